"""**What it checks.** GRPO or RLOO is not teaching the model to say nothing. It reports a run in which empty
completions have been rewarded above the others in their groups, and make up half of the latest ones.

**Why it hurts.** A test such as `answer in truth` is true of an empty string, and a penalty is smallest for one. The
reward rises to its maximum while the model learns to stop at once.

**Known false alarms.** A task in which saying nothing is often right.

**Fix.** Call each reward function on an empty string, and give that the lowest reward.
"""

from collections import Counter

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.run.measurements.update import EmptyCompletions

ROUNDS = 3
MOSTLY = 0.5


@detector(EmptyCompletions)
def check(run: RunView) -> Fault | None:
    events = run.require(EmptyCompletions, "No completions of a GRPOTrainer or RLOOTrainer were seen.")
    rounds = [one for one in events if one.rank == events[0].rank]
    first, last = _share(rounds[:1]), _share(rounds[-ROUNDS:])
    if len(rounds) <= ROUNDS or last < MOSTLY or last <= first or sum(one.advantage for one in rounds) <= 0:
        return None
    functions = Counter(one.favoured_by for one in rounds if one.favoured_by)
    function = functions.most_common(1)[0][0] if functions else None
    message = lines(
        f"The model is learning to say nothing: {last:.0%} of its completions are empty, up from {first:.0%}.",
        f"{function or 'The reward'} gives an empty completion more than it gives the others.",
    )
    fix = "Give an empty completion the lowest reward. Note that '' in text is always true."
    step = next(one.step for one in rounds if one.advantage > 0)
    evidence = {"empty": last, "at_first": first, "function": function}
    return Fault("warning", message, fix, step, evidence, at=f"reward {function}, trainer")


def _share(rounds: list[EmptyCompletions]) -> float:
    return sum(one.empty for one in rounds) / max(sum(one.completions for one in rounds), 1)
