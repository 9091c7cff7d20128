"""Learns the tokens that every training text starts with, and those that every masked prompt ends with."""

from itertools import takewhile

from trainwreck.recorder.batches.batch import HostBatch
from trainwreck.run.tokens import IGNORED, Grid

MIN_TEXTS = 16  # that differ
MAX_TOKENS = 64


class CommonTokens:
    def __init__(self) -> None:
        self._start: list[int] | None = None
        self._reversed_end: list[int] | None = None
        self._texts: set[int] = set()
        self.prompted = True

    def start_and_end(self) -> tuple[list[int], list[int]]:
        is_known = len(self._texts) >= MIN_TEXTS
        return (self._start or [], (self._reversed_end or [])[::-1]) if is_known else ([], [])

    def learn(self, batch: HostBatch, causal: bool) -> None:
        """Once they are known, one text of each batch is enough to show that they have changed."""
        is_known = len(self._texts) >= MIN_TEXTS
        if is_known and not self._start and not self._reversed_end:
            return
        labels = batch.labels if batch.labels is not None and batch.labels.shape == batch.ids.shape else None
        for sequence, start, end in batch.bounds()[-1:] if is_known else batch.bounds():
            ids = batch.ids[sequence, start:end]
            self._start = _shared(self._start, ids)
            if causal and self.prompted:
                prompt = 0 if labels is None else int((labels[sequence, start:end] != IGNORED).argmax())
                self.prompted = prompt > 1
                self._reversed_end = _shared(self._reversed_end, ids[:prompt][::-1]) if self.prompted else []
            if not is_known:
                self._texts.add(hash(ids.tobytes()))


def _shared(known: list[int] | None, ids: Grid) -> list[int]:
    if known is None:
        return ids[:MAX_TOKENS].tolist()
    pairs = zip(known, ids[: len(known)].tolist(), strict=False)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
