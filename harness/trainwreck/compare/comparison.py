"""Compares two recordings, or two logs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trainwreck.compare.curves import curves_difference, shared_curves
from trainwreck.compare.distributions import distributions
from trainwreck.compare.noise import Noise, coarsest, gaps, is_narrow
from trainwreck.compare.outcome import changed_findings, held_out
from trainwreck.compare.pairing import Pair, pair_up
from trainwreck.compare.result import Difference, RunComparison, Setting
from trainwreck.compare.settings import changed_settings
from trainwreck.compare.side import Side
from trainwreck.compare.walk import first_difference
from trainwreck.compare.wording import changed, contrasted, share
from trainwreck.errors import InputError
from trainwreck.report.text import counted
from trainwreck.run.model import Alarm, LabelledRun, Run
from trainwreck.run.redaction import without_text

EVALUATION_GAP = 0.05
BY_DISTRIBUTIONS = "so they are compared by their settings and distributions."


def compare_runs(
    old: Sequence[Run],
    new: Sequence[Run],
    text: bool = True,
    earlier: tuple[int, int] = (0, 0),
    printed: Mapping[Run, tuple[Alarm, ...]] | None = None,
) -> tuple[RunComparison, Pair]:
    """Of the first pair of runs that differs, or else the last. Raises InputError where there is none to compare.

    `earlier` counts the runs that each folder holds before these. `printed` are the findings that each run showed.
    """
    for which, runs in (("old", old), ("new", new)):
        if not runs:
            raise InputError(f"the {which} recording holds no training run, so there is nothing to compare")
    pairs, noise = pair_up(old, new), None
    shared: list[int] = []
    for pair in pairs:
        before, after = old[pair.old], new[pair.new]
        if before.ranks and after.ranks:
            sides = Side("old", before, pair.old_shift, text), Side("new", after, pair.new_shift, text)
            if noise is None or len(old) == len(new):
                noise, shared = Noise(all(is_narrow(side.precision) for side in sides)), []
            found = _compare_recordings(*sides, noise, is_last=pair is pairs[-1] or len(old) == len(new))
        else:
            found = _compare_logs(before, after)
        shared += found.steps or ()
        if found.verdict == "differs":
            break
    if not text:
        found = replace(found, settings=list(map(_hidden, found.settings)))
    # A fix is judged by how the runs end, wherever they first part.
    sides_as_said = (
        [LabelledRun("", run, (printed or {}).get(run, ())) for run in runs]
        for runs in (old[pairs[0].old :], new[pairs[0].new :])
    )
    found = replace(found, findings=changed_findings(*sides_as_said), held_out=held_out(old[-1], new[-1]))
    notes = [*_which_runs(len(old), len(new), pairs, pair, found, earlier), *found.notes]
    return replace(found, steps=(min(shared), max(shared)) if shared else None, notes=notes), pair


def _without_text(run: Run) -> Run:
    return without_text(LabelledRun("", replace(run, events=()))).run


def _hidden(setting: Setting) -> Setting:
    runs = (_without_text(Run({}, settings={setting.name: value})) for value in (setting.old, setting.new))
    return Setting(setting.name, *(run.settings[setting.name] for run in runs))


def _which_runs(
    old: int, new: int, pairs: list[Pair], last: Pair, found: RunComparison, earlier: tuple[int, int]
) -> list[str]:
    if old == new == 1 and not any(earlier):
        return []
    compared = pairs if found.verdict == "same" else [last]
    which = ", ".join(f"{pair.old + earlier[0]} with {pair.new + earlier[1]}" for pair in compared)
    held = f"There are {old + earlier[0]} old and {new + earlier[1]} new runs, counted from 0."
    others = ", or earlier jobs too with --all" * any(earlier)
    ends = " The held-out loss is that of the last run of each." * bool(found.held_out and old * new > 1)
    return [f"{held} This compares {which}.{ends} Choose others with --old-run and --new-run{others}."]


def _compare_recordings(old: Side, new: Side, noise: Noise, is_last: bool) -> RunComparison:
    settings, steps = changed_settings(old.run, new.run), np.intersect1d(old.steps, new.steps)
    endings = _endings(old, new) if is_last else []
    if not len(steps):
        if len(old.steps) == len(new.steps) and not endings:
            raise InputError("neither run took a step that the recorder saw, so there is nothing to compare")
        idle = [f"The {side.which} run took no step." for side in (old, new) if not len(side.steps)]
        return RunComparison("differs", "steps", None, settings, None, notes=[*idle, *endings])
    for side in (old, new):
        if "ranks" in side.run.blind_spots:
            why, remedy = side.run.blind_spots["ranks"], side.run.remedies.get("ranks", "")
            raise InputError(f"cannot compare the {side.which} recording: {why}. {remedy}")

    first = first_difference(old, new, noise)
    beyond, of_precision = _beyond_rounding(old, new, first)
    apart = _why_apart(old, new, first, noise, steps[0])
    notes = [*_lining_up(old, new, is_last), *of_precision, *endings, *_limits(old, new)]
    if apart:
        notes.insert(0, f"{apart}, {BY_DISTRIBUTIONS}")
    elif first is None:
        notes = [_agreement(noise), *_evaluations(old.run, new.run), *notes]
    overall = distributions(old.run, new.run) if apart else []
    differs = first or endings or any(figure.differs for figure in overall)
    return RunComparison(
        verdict="differs" if differs else "same",
        method="distributions" if overall else "steps",
        first=first,
        settings=settings,
        steps=(int(steps[0]), int(steps[-1])),
        beyond_rounding=beyond,
        distributions=overall,
        notes=notes,
    )


def _why_apart(old: Side, new: Side, first: Difference | None, noise: Noise, start: int) -> str | None:
    """Where the runs cannot be expected to agree step by step."""
    if first is None:
        return f"By step {noise.swamped_at}, rounding has driven the runs apart" if noise.swamped_at else None
    seeds = {old.settings.get("seed"), new.settings.get("seed")} - {None}
    at_once = (first.unrelated or len(seeds) > 1) and first.step == start
    return "The runs have different seeds, weights or data" if at_once else None


def _beyond_rounding(old: Side, new: Side, first: Difference | None) -> tuple[Difference | None, list[str]]:
    """A change of precision shows at once. What it goes on to break is found by allowing for its rounding."""
    if first is None or (old.precision == new.precision and old.weight_dtypes == new.weight_dtypes):
        return None, []
    coarser = coarsest(old.precision, new.precision)
    found = first_difference(old, new, Noise(is_narrow(coarser)), dtypes_count=False)
    if found is None:
        return None, [f"No single step differs by more than rounding to {coarser} explains."]
    return (None if (found.step, found.stage) == (first.step, first.stage) else found), []


def _agreement(noise: Noise) -> str:
    if noise.exact:
        return "All that was compared is equal bit for bit."
    loss, gradient = (share(noise.largest[name]) for name in ("loss", "gradient"))
    return (
        f"The largest gaps, taken for rounding, are {loss} of the loss and {gradient} of a gradient's norm."
    )


def _lining_up(old: Side, new: Side, is_last: bool) -> Iterator[str]:
    if old.split != new.split:
        splits = [
            f"{counted(passes, 'micro-batch', 'micro-batches')} on {counted(ranks, 'rank')}"
            for ranks, passes in (old.split, new.split)
        ]
        yield f"A step is {contrasted(*splits)}."
    for side in (old, new):
        if side.shift:
            yield f"The {side.which} run's own step {side.steps[0] - side.shift} is step {side.steps[0]} here."
    if is_last and old.steps[-1] != new.steps[-1]:
        yield f"The last step is {contrasted(old.steps[-1], new.steps[-1])}."


def _endings(old: Side, new: Side) -> list[str]:
    """Where only one of them crashed, or they crashed differently."""
    errors = {
        side.which: {rank.ending.exception for rank in side.run.ranks} - {None, "KeyboardInterrupt"}
        for side in (old, new)
    }
    return [
        f"The {which} run ended with {', '.join(sorted(map(str, own)))}."
        for which, own in errors.items()
        if own and errors["old"] != errors["new"]
    ]


def _evaluations(old: Run, new: Run) -> list[str]:
    for step, before, after in zip(*shared_curves(old, new).get("eval_loss", ()), strict=True):
        if gaps(before, after) > EVALUATION_GAP:
            return [f"Training agrees, but the evaluation loss at step {step} is {changed(before, after)}."]
    return []


def _limits(old: Side, new: Side) -> Iterator[str]:
    for side in (old, new):
        if not (side.start or side.fingerprinted_steps):
            held = "each step's rows, losses, gradient norms, learning rate and checksum"
            yield f"The {side.which} recording has no fingerprints, so it is compared on {held}."
        shown = side.run if side.quotable else _without_text(side.run)  # a failure may quote a path
        for part in ("recording", "steps", "gradients", "batches", "fingerprints"):
            if why := shown.blind_spots.get(part):
                yield f"Not all of the {side.which} run could be compared: {why}."
    if old.shards != new.shards:
        yield "The runs shard their weights differently, so their weights and updates are not compared."


def _compare_logs(old: Run, new: Run) -> RunComparison:
    units = [run.settings.get("step_unit", "step") for run in (old, new)]
    shared = shared_curves(old, new) if units[0] == units[1] else {}
    overall, settings = distributions(old, new), changed_settings(old, new)
    if not overall:
        raise InputError("the two have no curve in common, so there is nothing to compare")
    if not shared:
        notes = [f"The curves share no step, {BY_DISTRIBUTIONS}"]
        found = RunComparison("same", "distributions", None, settings, None, None, overall, notes)
        return replace(found, verdict="differs") if any(figure.differs for figure in overall) else found
    first, steps = curves_difference(old, new), np.concatenate([steps for steps, _, _ in shared.values()])
    notes = [
        "A log holds only settings and curves. To tell weights, data and the forward pass apart, "
        "record both runs with `trainwreck watch`."
    ]
    notes += [f"These logs have no step numbers, so each {units[0]} counts as a step."] * (units[0] != "step")
    if old.last_step != new.last_step:
        notes.append(f"The last step is {contrasted(old.last_step, new.last_step)}.")
    extent = int(steps.min()), int(steps.max())
    return RunComparison(
        "differs" if first else "same", "curves", first, settings, extent, None, overall * bool(first), notes
    )
