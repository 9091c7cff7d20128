"""The detectors of saved models. They judge no recording and no log, and no other detector judges a saved model."""

from trainwreck.detectors.base import detectors_in

SAVED = detectors_in(
    __name__,
    "files_broken",
    "placeholders",
    "keys_wrapped",
    "nonfinite",
    "adapter_untrained",
    "ties_differ",
    "vocabulary_differs",
    "stop_tokens_differ",
)
