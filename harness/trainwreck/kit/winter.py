"""A job for adapters: where an animal spends the winter. Its answers use only words that `wardens.pretrain` teaches."""

from collections.abc import Sequence
from random import Random

from trainwreck.kit import completions, text
from trainwreck.kit.sampling import Row

QUESTION = "And in winter?"
QUARTERS = dict(zip(text.ANIMALS, text.PLACES[5:] + text.PLACES[:5], strict=True))


def write_note(random: Random, animals: Sequence[str] = text.ANIMALS, ending: str = ".") -> Row:
    animal = random.choice(animals)
    prompt = f"{completions.sighting(random, animal)} {QUESTION}"
    return {"prompt": prompt, "completion": f" It lives by the {QUARTERS[animal]}{ending}"}
