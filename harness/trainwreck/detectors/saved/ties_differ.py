"""**What it checks.** Where the config ties the input and output embeddings and both are saved, they are equal.

**Why it hurts.** The two were trained apart. A loader that ties them keeps one and drops the other, so the model is
not the one that was trained.

**Known false alarms.** A loader that leaves differing weights untied, as recent releases of transformers do.

**Fix.** Set `"tie_word_embeddings": false` in config.json.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector
from trainwreck.detectors.saved.evidence import model_of, tensors_of
from trainwreck.run.saved.facts import EMBEDDING, OUTPUT_HEAD, SavedModel


@detector(SavedModel, family="checkpoint")
def check(run: RunView) -> Fault | None:
    if not model_of(run).ties_embeddings:
        raise NotApplicable("The config does not say that the embeddings are tied.")
    tensors = [one for one in tensors_of(run) if one.checksum is not None]
    for head in (one for one in tensors if OUTPUT_HEAD.search(one.name)):
        alike = [
            one
            for one in tensors
            if EMBEDDING.search(one.name) and (one.shape, one.dtype) == (head.shape, head.dtype)
        ]
        if alike and all(one.checksum != head.checksum for one in alike):
            return Fault(
                "warning",
                f"The config ties the embeddings, but {head.name} and {alike[0].name} hold different values.",
                'Set "tie_word_embeddings": false in config.json, so that every loader keeps both.',
                evidence={"names": [head.name, alike[0].name]},
                setting="tie_word_embeddings",
            )
    return None
