"""What happens to a data set before training."""

from trainwreck.run.records.base import Event, Fields, Public
from trainwreck.run.records.data import Data


class BatchedMap(Fields):
    """A call of `Dataset.map` with `batched=True` that returned fewer rows than it was given."""

    function: Public[str]
    columns: int  # that the function was given
    batches: int
    rows_given: int
    rows_kept: int
    share_of_bytes: float  # of the result, over those of the rows given


class ShrinkingMaps(Event, derived_from=Data, parts=("maps",)):
    """The last few such calls before the run, where the script uses `datasets`."""

    maps: list[BatchedMap]
