"""What several detectors read from a saved model."""

from trainwreck.detectors.base import NotApplicable, NotChecked, RunView
from trainwreck.detectors.wording import some_of
from trainwreck.run.saved.facts import SavedModel, SavedTensor, SavedTokenizer


def model_of(run: RunView) -> SavedModel:
    return run.events_of(SavedModel)[0]


def tensors_of(run: RunView) -> list[SavedTensor]:
    model = model_of(run)
    if model.pickled:
        raise NotChecked(
            f"The weights are pickled ({some_of(model.pickled, 2)}), and opening a pickle can run any code.",
            "If you trust the file, load the model and save it again as safetensors.",
        )
    if not model.tensors:
        raise NotChecked("No tensor could be read.")
    return model.tensors


def tokenizer_of(run: RunView) -> SavedTokenizer:
    model = model_of(run)
    if model.unread_tokenizer:
        raise NotChecked(model.unread_tokenizer)
    if model.tokenizer is None:
        raise NotApplicable("No tokenizer with a vocabulary in JSON is saved with the model.")
    return model.tokenizer
