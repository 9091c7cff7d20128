"""Tells a loss that should fall from one that need not, as in actor-critic and Q-learning, a temperature or a GAN."""

from trainwreck.detectors.base import NotApplicable
from trainwreck.run.derive.graph import Tensor, criteria_of, formula_of, loss_of
from trainwreck.run.model import Floats, Run
from trainwreck.run.records.batch import TRAINING_SET, Batch
from trainwreck.run.records.call import Call
from trainwreck.run.records.graph import NO_REDUCTION, Graph

OBJECTIVE = (Batch, Call, Graph)
FIRST_STEPS = 4
STALLED = 0.8  # of the early loss
_LIKELIHOODS = ("NllLoss", "BinaryCrossEntropy", "CtcLoss")
_DISTANCES = ("MseLoss", "SmoothL1Loss", "HuberLoss", "Pow", "Abs")


def require_fixed_targets(run: Run) -> None:
    """A log, or an older recording, does not show how the loss was made, and is taken to be of supervised training."""
    if run.settings.get("adversarial"):
        raise NotApplicable("the loss and the gradient follow another model that is trained at the same time")
    steps = [call.details for call in run.events_of(Call) if call.name == "step" and "passes" in call.details]
    if not steps or "trainer" in run.settings:
        return
    steps, losses = steps[:FIRST_STEPS], [loss_of(graph) for graph in run.events_of(Graph)[:1]]
    batches = [batch for batch in run.events_of(Batch) if batch.phase == "train"][:1]
    if any(map(_is_a_likelihood, losses)) or any(_is_a_language_models(batch) for batch in batches):
        return
    alone = [step for step in steps if not step["other_calls"]]
    if alone and any(batch.source == TRAINING_SET for batch in batches):
        return
    is_one_plain_call = alone == steps and all(step["forward_calls"] == step["passes"] for step in steps)
    if not (is_one_plain_call and any(map(_is_a_distance, losses))):
        raise NotApplicable(
            "the loss is not known to have fixed targets, so it need not fall, as in reinforcement learning"
        )


def _is_a_likelihood(loss: Tensor) -> bool:
    """With no reduction, each sample's may be weighted by a reward."""
    criteria = [one for one in criteria_of(loss) if one.made_by(*_LIKELIHOODS)]
    return any(one.attribute("reduction") != NO_REDUCTION for one in criteria)


def _is_a_language_models(batch: Batch) -> bool:
    return (
        batch.tokens is not None and batch.tokens.labels is not None and "follows_conventions" in batch.traits
    )


def _is_a_distance(loss: Tensor) -> bool:
    return any(one.made_by(*_DISTANCES) for one in (*formula_of(loss), *criteria_of(loss)))


def has_stalled(loss: Floats) -> bool:
    quarter = max(len(loss) // 4, 1)
    return len(loss) > 0 and bool(loss[-quarter:].mean() >= STALLED * loss[:quarter].mean() > 0)
