"""The operations between a model's outputs and its loss."""

from trainwreck.run.records.base import Event, Fields, Private, Public, SourceFile

NO_REDUCTION = 0


class ConstantTerm(Fields):
    """A number with no gradient that was added to the loss."""

    value: float
    file: SourceFile[str | None]  # with `line` and `text`, where the user's own code added it
    line: int | None
    text: Private[str | None]
    added_by: Public[str]  # the function
    computed: bool = False  # the user's code reduces a tensor to it, so it is no placeholder


class Node(Fields):
    """A tensor, and the operation that made it."""

    operation: Public[str]  # as autograd names it
    shape: Public[list[int]]
    dtype: Public[str | None] = None  # unless it is float32
    # Indices into the graph, with None for an operand that has no gradient. None where they were not followed.
    inputs: Public[list[int | None] | None] = None
    is_output: bool | None = None  # of a model
    is_parameter: bool | None = None
    attributes: Public[dict[str, float] | None] = None  # its scalar arguments, and what was measured on it
    # Of a criterion: the deciles of a sample, from the least to the greatest.
    targets: list[float] | None = None
    constant: ConstantTerm | None = None  # that it added


class Graph(Event):
    """Of a step's first backward pass. The loss comes first, and the nodes nearest to it next."""

    nodes: list[Node]
    nth_step: int
    constants_followed: bool
    partly_frozen: bool  # the model has frozen parameters
