"""How a run begins, goes on and ends."""

from dataclasses import field
from typing import Literal

from trainwreck.run.records.base import UNSET, Event, Fields, Public, Record

How = Literal["finished", "stopped", "exception", "idle"]
TOKEN_LABELS = "token labels"  # among the answers of a tagger or a masked language model
UNTRAINED_JOB = "untrained"  # stands for a command that trained nothing, until a later run begins


class Begin(Record):
    """The first line of each run on each rank."""

    rank: int
    world_size: int
    job: str  # equal on the ranks of one job
    time: float


class RunName(Record, kind="name"):
    """What a report calls the run, such as its model's class. No detector gets it."""

    name: str
    script: str | None = None  # the file that Python was started with. None under --no-text
    has_arguments: bool = False  # which are not recorded


class VocabularyFile(Record, kind="vocabulary"):
    """The file in the recording's folder that holds the tokenizer's pieces."""

    file: str | None


class Step(Record, parts=("steps",)):
    """One optimizer step."""

    step: int = UNSET
    loss: float | None = None
    grad_norm: float | None = None  # before clipping, and unscaled
    grad_norm_is_share: bool = False  # it is of this rank's shard
    learning_rate: float | None = None
    checksum: float | None = None  # of a sample of the weights, after the update
    loss_scale: float | None = None
    skipped: bool | None = None  # by a GradScaler
    samples: str | None = None  # packed records of `format.SAMPLE`


class Layers(Event, parts=("gradients",)):
    """Gradient norms before clipping."""

    norms: Public[dict[str, float]]  # by layer
    largest: Public[dict[str, float]]  # by tensor, largest first


class Log(Record, parts=()):
    """What the trainer logged."""

    step: int = UNSET
    values: dict[str, float]


class BlindSpot(Record):
    """Something that the recorder could not see. With the part `steps`, it could not follow the run."""

    part: str
    why: str
    failed: bool = False  # a fault in the recorder, and no known limit
    remedy: str | None = None  # a sentence on how the user can let the recorder see it


class End(Record):
    """A process that was killed has none. With `idle`, the thread, task or cell that trained is over.

    A later step or a later end replaces it.
    """

    how: How
    exception: str | None  # its class, and never its message
    status: int | None = None  # that the script gave as it exited
    # Nothing ended the run before the interpreter did, with a status that we cannot see.
    at_exit: bool = False


class MicroBatch(Fields):
    samples: str  # packed records of `format.SAMPLE`
    tokens: str | None  # packed records of `format.TOKEN`, but not under --no-text
    notes: list[str | None] | str | None  # on each sample's row, or one for all of them
    other_inputs: dict[str, list[int]]  # images and audio, by shape
    # As `Sample.answers`, for each sample.
    answers: dict[str, list[float] | list[list[int]]] = field(default_factory=dict)


class KeptBatch(Record, parts=("batches",)):
    """All the samples of one step. These lines have files of their own, under a cap."""

    step: int
    micro_batches: list[MicroBatch]


class LastBatch(KeptBatch):
    """What the model is about to be fed. It is the second line of the state file."""

    shape: list[int]
    memory: dict[str, int]
