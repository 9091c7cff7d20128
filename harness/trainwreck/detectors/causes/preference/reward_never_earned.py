"""**What it checks.** Each reward function of GRPO or RLOO has an effect. It reports one that has given 0 to every
completion while the others vary, over 200 steps or over a finished run of 20 or more.

**Why it hurts.** A constant reward adds nothing to any advantage, so what it was meant to teach is never taught. The
total reward still rises, which hides it. Often its pattern expects text that the chat template has already put into
the prompt, or text with no special tokens.

**Known false alarms.** A sparse reward that is first earned later. A function whose name says that it is a penalty is
not judged.

**Fix.** Call the function on a few real completions (`log_completions=True`), and make it match them.
"""

import re

import numpy as np

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.wording import counted, some_of
from trainwreck.run.records.progress import End, Log
from trainwreck.run.records.settings import Settings

STEPS_IF_RUNNING, STEPS_IF_FINISHED = 200, 20
_MEAN = re.compile(r"rewards/(.+)/mean")
_PENALTY = re.compile("penal|punish", re.IGNORECASE)


@detector(Settings, Log, End, sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    means = {found[1]: curve for name, curve in run.logged.items() if (found := _MEAN.fullmatch(name))}
    if run.settings.get("objective") != "grpo" or len(means) < 2:
        raise NotApplicable("It needs the log of a GRPOTrainer or RLOOTrainer with several reward functions.")
    steps = max(int(curve.steps.max(initial=0)) for curve in means.values()) - run.first_step + 1
    earned = {name for name, curve in means.items() if np.nan_to_num(curve.values).any()}
    idle = [name for name in means if name not in earned and not _PENALTY.search(name)]
    if not idle or not earned:  # with no reward at all, no-reward-variance says more
        return None
    if steps < (STEPS_IF_FINISHED if run.finished else STEPS_IF_RUNNING):
        raise NotChecked(
            f"{some_of(idle)} has been 0 so far, which is too soon to tell.", "Train for longer."
        )
    message = lines(
        f"{some_of(idle)} gave 0 to every completion in {counted(steps, 'step')}, so it teaches nothing.",
        f"The reward came from {some_of(sorted(earned))} alone.",
    )
    fix = "Call it on a few real completions. They hold neither the prompt nor what the chat template adds to it."
    return Fault(
        "warning", message, fix, run.first_step, {"functions": idle}, at=f"reward {idle[0]}, trainer"
    )
