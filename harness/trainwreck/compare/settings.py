"""The settings and library versions that differ."""

from trainwreck.analysis.settings import settings_of
from trainwreck.compare.result import Setting
from trainwreck.run.model import Run

_ABSENT_WHEN_UNSET = ("objective", "trainer", "pad_token_id", "eos_token_id", "bos_token_id")
# Each says again what the name on its right says, where that differs too.
_ECHOES = {
    "micro_batches": "gradient_accumulation_steps",
    "epsilon": "adam_epsilon",
    "lr": "learning_rate",
    "initial_lr": "learning_rate",
    "eps": "epsilon",
    "weight_decay": "weight_decay",
    "gradient_checkpointing": "activation_checkpointing",
}


def changed_settings(old: Run, new: Run) -> list[Setting]:
    """Only what both runs hold: a release may add an argument, and an older recording has fewer."""
    both = [settings_of(run) for run in (old, new)]
    if old.ranks and new.ranks:
        both = [dict.fromkeys(_ABSENT_WHEN_UNSET) | settings for settings in both]
    before, after = both
    names = {name for name in before.keys() & after.keys() if repr(before[name]) != repr(after[name])}
    names = {name for name in names if before[name] != after[name]}  # NaN is NaN, and 1 is 1.0
    if "first_step" in names:  # the rate at the first step is then only the schedule's position
        names = {name for name in names if not name.endswith("].lr")}
    kept = sorted((name for name in names if not _is_an_echo(name, names)), key=lambda one: ("." in one, one))
    return [Setting(name, before[name], after[name]) for name in kept]


def _is_an_echo(name: str, names: set[str]) -> bool:
    source = _ECHOES.get(name.rpartition("].")[2])
    return source != name and source in names
