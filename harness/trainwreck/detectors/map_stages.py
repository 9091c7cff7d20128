"""The calls of `Dataset.map` whose function the recorder did not hear."""

from trainwreck.detectors.base import Location, NotChecked, RunView
from trainwreck.run.records.data import Data

PARTS = ("maps", "dropped-text")


def unheard_maps(run: RunView) -> list[Data]:
    """One rank often runs a map first, and the others read its result from the cache."""
    maps = [one for one in run.events_of(Data) if one.name == "map"]
    heard = {_call(one) for one in maps if "share_explained" not in one.details}
    return [one for one in maps if _call(one) not in heard]


def _call(stage: Data) -> tuple[object, ...]:
    return stage.file, stage.line, stage.rows_in, stage.details.get("function")


def cannot_tell(stage: Data, what: str) -> NotChecked:
    where = f"The map at {stage.file}:{stage.line}" if stage.file else "A map"
    return NotChecked(
        f"{where} was read from the cache or ran in spawned processes, and its rows do not show {what}.",
        "Run once with datasets.disable_caching() before the first map. If its workers are spawned, drop num_proc too.",
    )


def place_of(stage: Data) -> Location | None:
    return Location(stage.file, stage.line) if stage.file and stage.line else None
