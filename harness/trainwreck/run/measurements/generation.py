"""How the model is taught to stop, and how its replies end."""

from trainwreck.run.records.base import Event, Public
from trainwreck.run.records.batch import Batch, SpecialToken


class TextEndings(Event, kind="terminator", derived_from=Batch):
    """The special token that most of a causal model's first training texts end with."""

    texts: int  # so far
    ended: int  # have `token` among their last supervised tokens, and no stop id there
    token: SpecialToken | None
    is_eos: bool  # `token` is the tokenizer's own end-of-sequence token
    stop_ids: Public[list[int]]  # of the generation config
    pretrained: bool  # the model was loaded, and not built from a config


class Generation(Event, kind="generate", derived_from=Batch, parts=("generation",)):
    """A call of `generate` that differs in kind from those before it."""

    prompts: int
    right_padded: int | None = None  # None for an encoder-decoder
    hold_answer: int | None = None  # prompts that contain their own `labels`; None for an encoder-decoder
    replies: int
    new_tokens: int  # of the longest reply
    cut: int  # replies that ran to the length limit
    default_limit: bool  # nobody set one
    longer_references: int | None = None  # `labels` that are longer than any reply; None without labels
    stop_ids: Public[list[int]]
    own_stopping: bool  # the caller had other criteria too
    # Replies that went on after `terminator`; None without a tokenizer or a stop id.
    overran: int | None = None
    terminator: SpecialToken | None = None
