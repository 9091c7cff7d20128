"""What a rank is doing while it takes no step."""

from dataclasses import field

from trainwreck.run.records.base import Event, Fields, Private, Public, SourceFile


class Frame(Fields):
    file: SourceFile[str]  # from the working directory, or from the folder where its package is installed
    line: int
    function: Public[str]
    is_users: bool  # not of an installed package
    took_step: bool  # this call was already under way at the last step
    source: Private[str | None]  # the user's line, but not under --no-text


class Pause(Event, parts=("stalls",)):
    """A look at the training thread, some seconds after its last step. `step` is the step that is to come."""

    time: float
    seconds: float  # since the last step
    still_seconds: float  # for which the stack has not moved and no forward pass has begun
    cpu_share: float  # of one core, used by the process and its children since the last look
    bytes_per_second: float  # read and written
    usual_step_seconds: float | None
    longest_step_seconds: float  # with any evaluation or save between two steps
    passes: int  # forward passes since the last step
    with_gradients: bool  # the last of them
    in_eval_mode: bool  # where the model was not at the last step
    in_loop: bool  # the code can come round to the step again
    stack: list[Frame]  # outermost first
    # How many it has begun, by process group.
    collectives: Public[dict[str, int]] = field(default_factory=dict)
    queues_collectives: bool = False  # as NCCL does, so that a wait for one shows in no frame
    over: bool = False  # training went on
