"""Joins the results of a run's shards."""

from collections import Counter
from collections.abc import Callable, Sequence

from trainwreck.bench.results import Environment, Results
from trainwreck.bench.scoring import assembled
from trainwreck.errors import InputError

_SHARED: dict[str, Callable[[Environment], object]] = {
    "command": lambda environment: environment.command,
    "device": lambda environment: environment.device,
    "number of shards": lambda environment: environment.shard and environment.shard[1],
    # Runners differ in their release of Python more often than matters.
    "versions": lambda environment: environment.versions | {"python": None},
}


def merged(shards: Sequence[Results]) -> Results:
    """Refuses anything but each shard of one run, once: a part must not pass for the whole."""
    environments = [shard.environment for shard in shards]
    places = [environment.shard for environment in environments if environment.shard]
    if len(places) < len(shards):
        raise InputError("only the results of `trainwreck cases --shard I/N` can be merged")
    first = environments[0]
    for name, of in _SHARED.items():
        for other in environments:
            if of(other) != of(first):
                raise InputError(f"the shards differ in their {name}: {of(first)} and {of(other)}")
    given, count = Counter(index for index, _ in places), places[0][1]
    if twice := [str(index) for index, times in given.items() if times > 1]:
        raise InputError(f"shard {', '.join(twice)} of {count} is given more than once")
    if missing := [str(index) for index in range(1, count + 1) if index not in given]:
        raise InputError(f"shard {', '.join(missing)} of {count} is missing")
    scored = sorted((case for shard in shards for case in shard.everything), key=lambda case: case.id)
    if twice := [name for name, times in Counter(case.id for case in scored).items() if times > 1]:
        raise InputError(f"{', '.join(twice)} is in several shards, so they ran different sets of cases")
    if len({case.revision_covers for case in scored}) > 1:
        raise InputError("the shards were run by different releases of trainwreck")
    whole = {
        "shard": None,
        "hardware": "; ".join(dict.fromkeys(environment.hardware for environment in environments)),
        "seconds": max(environment.seconds for environment in environments),
        "peak_memory_mb": max(environment.peak_memory_mb for environment in environments),
        "reused_runs": sum(environment.reused_runs for environment in environments),
    }
    return assembled(first.model_copy(update=whole), scored)
