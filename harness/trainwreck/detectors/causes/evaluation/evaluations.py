"""Reads the calls of a model that were evaluations, and no part of its training."""

from trainwreck.detectors.base import NotApplicable, RunView
from trainwreck.run.measurements.evaluation import Evaluation
from trainwreck.run.records.progress import End
from trainwreck.run.records.settings import Settings

EVALUATION_EVIDENCE = (Evaluation, Settings, End)
STEPS_TO_TELL = 3  # a teacher's or a sampler's calls come again sooner


def evaluations(run: RunView) -> list[Evaluation]:
    events = run.events_of(Evaluation)
    is_over = all(rank.ending.how == "finished" for rank in run.ranks)
    if any(event.routine for event in events) or run.settings.get("adversarial"):
        raise NotApplicable("The model's calls without gradients are part of its training.")
    if run.settings.get("objective") not in (None, "reward"):
        raise NotApplicable("The trainer also calls the model without gradients in order to train it.")
    settled = [event for event in events if is_over or event.step + STEPS_TO_TELL <= run.last_step]
    if not settled:
        raise NotApplicable("No evaluation under torch.no_grad() was seen.")
    return settled
