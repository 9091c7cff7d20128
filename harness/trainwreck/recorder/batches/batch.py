"""One micro-batch on the host, split into samples."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainwreck.recorder.batches.row_index import Span, Tokens
from trainwreck.recorder.batches.tensors import Fed
from trainwreck.recorder.tensors.transfer import Fetched
from trainwreck.run import format
from trainwreck.run.records.progress import TOKEN_LABELS
from trainwreck.run.tokens import IGNORED


@dataclass
class Samples:
    """A micro-batch as it is stored: `tokens` holds each sample's `length` tokens in turn."""

    figures: NDArray[np.void]  # of dtype format.SAMPLE
    tokens: NDArray[np.void]  # of dtype format.TOKEN
    notes: list[str | None] | str | None
    other_inputs: dict[str, list[int]]
    answers: dict[str, list[Any]]
    is_whole: bool = True


@dataclass
class _Layout:
    """The samples without their losses."""

    supervised: bytes | None  # the mask that it was made for
    figures: NDArray[np.void]
    tokens: NDArray[np.void]
    notes: list[str | None] | str | None
    positions: NDArray[np.intp]  # of each token, in the flattened batch
    owners: NDArray[np.intp]  # the sample of each token


class HostBatch:
    """Arrays are sequences by positions. An encoder-decoder's target stands to the right of its source."""

    def __init__(self, fed: Fed, labels: Fetched | None, encoder_decoder: bool) -> None:
        self.shape, self.other_inputs = fed.shape, fed.other_inputs
        self.ids = fed.ids.value if fed.ids else np.zeros((fed.shape[0], 0), np.int64)
        mask = fed.mask.value if fed.mask else None
        self.real = mask != 0 if mask is not None else np.ones(self.ids.shape, bool)
        self.has_mask = fed.has_mask
        self.has_own_mask = self.has_mask and mask is None  # of more dimensions than the ids
        self.decoder_ids = fed.decoder_ids.value if fed.decoder_ids else None
        self._positions = fed.positions.value if fed.positions else None
        self.labels = labels.value if labels else None
        self.has_target = (
            self.labels is not None and self.labels.ndim == 2 and (encoder_decoder or not fed.ids)
        )
        self.is_batch_first = True  # false where nothing shows that
        self.classes: NDArray[Any] | None = None  # the targets of a loss with one for each sequence
        self.answers: dict[str, list[Any]] = {}  # for each sequence: its label and prediction, say
        self.token_loss: NDArray[Any] | None = None  # shaped as the targets: the labels, or else the ids
        self.token_labels: NDArray[Any] | None = None  # a tagger's, say, which are not the tokens
        self.supervised: NDArray[Any] | None = None
        self.sequence_loss: NDArray[Any] | None = None  # where the loss is not a sum over tokens
        if mask is None and self._positions is not None:
            self._unmark_trailing_padding(self._positions)
        self._kept = format.kept_sequences(len(self.ids))
        self._documents = self._find_documents(is_masked=mask is not None)
        self._spans: list[list[Span]] = []
        self._layout: _Layout | None = None

    def _unmark_trailing_padding(self, positions: NDArray[Any]) -> None:
        """A packed sequence has no mask. Its padding is a last document that repeats one token."""
        repeated = np.logical_and.accumulate((self.ids == self.ids[:, -1:])[:, ::-1], axis=1)[:, ::-1]
        restarted = repeated & (positions == 0)
        restarted[:, :1] = False
        self.real &= ~np.logical_or.accumulate(restarted, axis=1)

    def _find_documents(self, is_masked: bool) -> list[tuple[int, int, int]]:
        """Sequence, start and end of each document. Packed ones show where their positions start again."""
        if not is_masked and self._positions is None:
            return list(zip(range(self._kept), repeat(0), repeat(self.ids.shape[1])))
        real = self.real[: self._kept]
        starts, ends = real.argmax(1).tolist(), (real.shape[1] - real[:, ::-1].argmax(1)).tolist()
        documents = []
        for sequence, (start, end) in enumerate(zip(starts, ends, strict=True)):
            cuts = [start, end]
            if self._positions is not None:
                positions = self._positions[sequence, start:end]
                # Padding has position 0 throughout, and starts no document.
                restarts = np.flatnonzero((positions[1:-1] == 0) & (positions[2:] == 1)) + 1 + start
                cuts[1:1] = restarts.tolist()
            documents += [(sequence, cuts[i], cuts[i + 1]) for i in range(len(cuts) - 1)]
        return documents

    def bounds(self) -> list[tuple[int, int, int]]:
        return self._documents

    def row_starts(self) -> list[tuple[int, int]]:
        """Sequence and position of each row that was found within a document, after its first."""
        placed = zip(self._documents, self._spans, strict=False)
        return [
            (sequence, start + span.start) for (sequence, start, _), spans in placed for span in spans[1:]
        ]

    def documents(self) -> list[Tokens]:
        if not self.ids.size:
            return [self.ids.ravel()] * len(self._documents)
        return [self.ids[sequence, start:end] for sequence, start, end in self._documents]

    def place(self, spans: list[list[Span]]) -> None:
        """Take the rows that each of `documents()` holds."""
        self._spans, self._layout = spans, None

    def samples(self, micro_batch: int) -> Samples:
        """Asked before the forward pass and again after it, which as a rule adds only the losses."""
        supervised = None if self.supervised is None else self.supervised.tobytes()
        if self._layout is None or self._layout.supervised != supervised:
            self._layout = self._lay_out(supervised)
        layout = self._layout
        figures, tokens, count = layout.figures, layout.tokens, len(layout.figures)
        figures["micro_batch"] = micro_batch
        if self.supervised is not None and self.token_loss is not None:
            losses = self._on_the_grid(np.where(self.supervised, self.token_loss, 0))
            tokens["loss"] = losses.take(layout.positions)
        if self.sequence_loss is not None and len(self.sequence_loss) == count:
            figures["loss"] = self.sequence_loss
            figures["flags"] |= format.MEASURED | format.PER_SEQUENCE
            if self.supervised is None:
                figures["supervised"] = 1
        elif self.token_loss is not None:
            sums = np.bincount(layout.owners, tokens["loss"], count)
            figures["loss"] = sums / np.maximum(figures["supervised"], 1)
            figures["flags"] |= format.MEASURED | (0 if self.is_batch_first else format.UNKNOWN_AXIS)
        answers = {name: values for name, values in self.answers.items() if len(values) == count}
        if self.token_labels is not None and self.supervised is not None:
            labels = self.token_labels.take(layout.positions[tokens["supervised"]])
            answers[TOKEN_LABELS] = [
                one.tolist() for one in np.split(labels, figures["supervised"].cumsum()[:-1])
            ]
        return Samples(figures, tokens, layout.notes, self.other_inputs, answers, self._kept == len(self.ids))

    def _lay_out(self, key: bytes | None) -> _Layout:
        spans = list(chain.from_iterable(self._spans))
        *_, rows, notes, fragments = zip(*spans, strict=True) if spans else [()] * 3
        ids, shown = self.ids[: self._kept], self.real[: self._kept]
        if self.has_target and self.labels is not None:
            labels = self.labels[: self._kept]
            ids, shown = np.hstack([ids, labels]), np.hstack([shown, labels != IGNORED])
        supervised = None if self.supervised is None else self._on_the_grid(self.supervised)
        # Padding matters only where it is in the loss.
        positions = (shown if supervised is None else shown | supervised).ravel().nonzero()[0]
        owners = self._openings(ids.shape[1]).searchsorted(positions, "right") - 1

        tokens, figures = np.zeros(len(positions), format.TOKEN), np.zeros(len(spans), format.SAMPLE)
        tokens["id"] = ids.take(positions)
        figures["row"] = [format.UNKNOWN if row is None else row for row in rows]
        if any(fragments):
            figures["flags"] = np.multiply(fragments, format.FRAGMENT)
        figures["length"] = np.bincount(owners, minlength=len(spans))
        if supervised is None:
            figures["supervised"] = format.UNKNOWN
        else:
            tokens["supervised"] = supervised.take(positions)
            figures["supervised"] = np.bincount(owners, tokens["supervised"], len(spans))
        return _Layout(
            key, figures, tokens, notes[0] if len(set(notes)) == 1 else list(notes), positions, owners
        )

    def _on_the_grid(self, of_the_targets: NDArray[Any]) -> NDArray[Any]:
        kept = of_the_targets[: self._kept]
        return np.pad(kept, ((0, 0), (self.ids.shape[1], 0))) if self.has_target else kept

    def _openings(self, width: int) -> NDArray[Any]:
        """Where each sample begins in the flattened batch. Padding belongs to the sample beside it."""
        openings, previous = [], -1
        for (sequence, start, _), spans in zip(self._documents, self._spans, strict=True) if width else ():
            for span in spans:
                openings.append(sequence * width + (start + span.start if sequence == previous else 0))
                previous = sequence
        return np.array(openings)


Reading = Callable[[HostBatch], object]  # lays what was fetched over the batch, once that is on the host
