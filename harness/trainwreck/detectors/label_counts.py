"""Reads the recorder's counts of what the first batches, and a few later ones, taught."""

from trainwreck.detectors.base import NotApplicable, NotChecked, RunView
from trainwreck.run.measurements.data import Labels

NAME_THE_TOKENIZER = "If the run has one, call trainwreck.watch(tokenizer=tokenizer) before training."


def input_events(run: RunView) -> list[Labels]:
    events = [event for event in run.events_of(Labels) if event.tokens]
    if not events:
        raise NotApplicable("No batch of tokens was seen.")
    return events


def target_events(run: RunView) -> list[Labels]:
    if run.settings.get("objective"):
        raise NotApplicable("It judges losses over tokens, and this loss is another kind.")
    events = [event for event in run.events_of(Labels) if event.targets]
    if not events:
        raise NotApplicable("No loss over tokens was seen.")
    return events


def require_tokenizer(run: RunView) -> None:
    if "padding_side" not in run.settings:
        raise NotChecked("No tokenizer was seen.", NAME_THE_TOKENIZER)
