"""**What it checks.** DPO does not make the chosen replies themselves unlikely. It reports a run in which their
log-probability has fallen to 2.5 times the reference model's, and by 10 or more, over the last five logs.

**Why it hurts.** The loss only asks that the chosen reply beat the rejected one, and is just as content when both
become unlikely. The margin and the accuracy rise while the probability goes to text that is neither, often gibberish.

**Known false alarms.** None known. A smaller fall is usual, and is not reported.

**Fix.** Lower the learning rate, raise `beta`, or add the `sft` loss on the chosen replies.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.run.records.progress import Log
from trainwreck.run.records.settings import Settings

FACTOR = 2.5
MIN_FALL = 10
LOGS = 5


@detector(Settings, Log, at="arguments, trainer", sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    beta = run.settings.get("beta")
    likelihood, reward = (run.logged.get(name) for name in ("logps/chosen", "rewards/chosen"))
    if run.settings.get("objective") != "dpo" or not beta or likelihood is None or reward is None:
        raise NotApplicable("It needs the log of a DPOTrainer.")
    now = float(likelihood.values[-LOGS:].mean())
    reference = now - float(reward.values[-LOGS:].mean()) / beta
    # Trainers with no reference model log the likelihood itself as the reward.
    if not now <= min(FACTOR * reference, reference - MIN_FALL) or not reference < -1:
        return None
    message = lines(
        f"The log-probability of the chosen replies has fallen to {now:.3g}, "
        f"from the reference model's {reference:.3g}.",
        "DPO is making both replies of each pair unlikely, so the model will write neither.",
    )
    fix = 'Lower the learning rate or raise beta, or anchor the chosen replies with loss_type=["sigmoid", "sft"].'
    step = int(likelihood.steps[-LOGS:][0])
    return Fault("warning", message, fix, step, {"now": now, "reference": reference}, setting="loss_type")
