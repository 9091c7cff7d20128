"""**What it checks.** In GRPO and RLOO, some completions of a prompt earn more than others. It reports a run in which
nearly every group has had equal rewards from the start: after two steps where the completions are cut at the length
limit, and otherwise after ten. It follows the first 32 steps itself, and the trainer's log after that.

**Why it hurts.** A completion's advantage is its reward less its group's mean. With equal rewards that is 0, and so
is the policy's gradient. A loss of 0 is normal in GRPO, so the loss does not show it.

**Known false alarms.** A sparse reward that is first earned later, until it is. A run that learns its task, and then
earns the full reward everywhere, is not reported.

**Fix.** Raise `max_completion_length` where completions are cut. Otherwise sample at a temperature near 1, test the
reward function on real completions, and choose prompts that the model solves some of the time.
"""

from statistics import fmean

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.update import PreferenceFigures
from trainwreck.run.records.progress import Log
from trainwreck.run.records.settings import Settings

EQUAL, CUT, REWARD = "frac_reward_zero_std", "completions/clipped_ratio", "reward"
EQUAL_SHARE = 0.95
CUT_SHARE = 0.8
MIN_STEPS_IF_CUT, MIN_STEPS = 2, 10
GREEDY_TEMPERATURE = 0.3


@detector(Settings, Log, PreferenceFigures, at="trainer", sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    if run.settings.get("objective") != "grpo":
        raise NotApplicable("It needs trl's GRPOTrainer or RLOOTrainer.")
    events = [event for event in run.events_of(PreferenceFigures) if event.equal_groups is not None]
    if not events:
        raise NotChecked(
            "The trainer does not report the spread of its rewards.",
            "Upgrade trl to a version that logs frac_reward_zero_std.",
        )
    figures = {}
    for name, field in ((EQUAL, "equal_groups"), (CUT, "cut_completions"), (REWARD, "reward")):
        logged = run.curve(name)
        by_step = dict(zip(logged.steps.tolist(), logged.values.tolist(), strict=True))
        figures[name] = by_step | {e.step: value for e in events if (value := getattr(e, field)) is not None}
    equal, cut, reward = (fmean(figures[name].values() or [0.0]) for name in (EQUAL, CUT, REWARD))
    steps = max(figures[EQUAL]) - events[0].step + 1
    if not equal >= EQUAL_SHARE:
        return None
    if steps < (MIN_STEPS_IF_CUT if cut >= CUT_SHARE else MIN_STEPS):
        raise NotChecked(
            f"{equal:.0%} of the groups have had one reward so far, which is too soon to tell.",
            f"Train for {MIN_STEPS} steps or more.",
        )
    why, fix = _why_and_fix(events[0], cut)
    message = lines(
        f"Over {counted(steps, 'step')}, {equal:.0%} of the groups had one reward for all their completions, "
        f"{reward:.3g} on average, so there is no advantage to learn from.",
        why,
    )
    evidence = {"equal_groups": equal, "cut_completions": cut, "mean_reward": reward}
    return Fault("error" if equal == 1 else "warning", message, fix, events[0].step, evidence)


def _why_and_fix(given: PreferenceFigures, cut: float) -> tuple[str | None, str]:
    if given.temperature is not None and given.temperature <= GREEDY_TEMPERATURE:
        return (
            f"At temperature={given.temperature:g} a group's completions hardly differ.",
            "Raise temperature to 1.",
        )
    if cut >= CUT_SHARE:
        limit = f"={given.max_completion_length:,}" if given.max_completion_length is not None else ""
        return (
            f"{cut:.0%} of the completions were cut at max_completion_length{limit}.",
            "Raise max_completion_length until most completions reach their answer.",
        )
    return (
        None,
        "Read some completions, and test the reward function on them. If they are all alike, look at the sampling "
        "settings, also in the checkpoint's generation_config.json. Use prompts that the model sometimes solves.",
    )
