"""Makes records of lines such as `step 10 | loss 2.31`, which training loops print or put on a progress bar."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TextIO

from trainwreck.run.logs.lines import Line, read_lines
from trainwreck.run.logs.names import is_evaluation, is_loss, name_of
from trainwreck.run.logs.options import LogOptions
from trainwreck.run.logs.sheet import Sheet

MIN_LINES = 3
MIN_BARE_LINES = 10  # with neither a step nor an epoch
_ON_A_BAR = "on a bar"
Record = dict[str, float]


@dataclass
class _Survey:
    """How many lines of each kind hold a training loss."""

    by_step: int = 0
    within_epochs: int = 0  # of those, lines that are not the last of their counter
    by_epoch: int = 0
    bare: int = 0
    others: int = 0  # lines with a step and no training loss
    evaluations: int = 0
    by_name: Counter[str] = field(default_factory=Counter)
    by_counter: Counter[tuple[str, int | None]] = field(default_factory=Counter)

    def count(self, line: Line) -> None:
        self.by_name.update(line.losses)
        if not line.losses:
            self.others += line.step is not None
            self.evaluations += any(map(is_loss, line.figures))
        elif line.step is not None:
            self.by_step += 1
            self.by_counter[line.counter, line.total] += 1
            self.within_epochs += line.step != line.total or line.epoch is None
        elif line.epoch is not None:
            self.by_epoch += 1
        else:
            self.bare += 1

    @property
    def usual_losses(self) -> list[str]:
        """Commonest first. A line or two with other names are another program's, and make no curve."""
        names = [name for name, _ in self.by_name.most_common()]
        return [name for name in names if self.by_name[name] >= MIN_LINES] or names

    @property
    def axis(self) -> str | None:
        """By step where the lines tell it, since an epoch's mean loss is no record among those of its steps."""
        if self.by_step >= MIN_LINES and self.within_epochs:
            return "step"
        if self.by_step + self.by_epoch >= MIN_LINES:
            return "epoch"
        if self.bare >= MIN_BARE_LINES:
            return "record"
        return "step" if self.others >= MIN_LINES else "epoch" if self.evaluations >= MIN_LINES else None


def read_labelled_lines(text: TextIO, options: LogOptions) -> Sheet:
    survey, sheet = _Survey(), Sheet()
    for line in read_lines(text):
        if not line.is_running_mean:
            survey.count(line)
    if survey.axis is None:
        return sheet
    text.seek(0)
    records = _Records(survey)
    sheet.add_records(_without_repeats(records.of(read_lines(text)), survey.axis))
    sheet.remarks += records.remarks()
    sheet.nans_are_measured = True
    return sheet


class _Records:
    """Gives each line its step in the whole run."""

    def __init__(self, survey: _Survey) -> None:
        self._axis, self._has_training = survey.axis, survey.by_step >= MIN_LINES
        self._usual, self._counters = set(survey.usual_losses), survey.by_counter
        self._has_a_total_loss = bool(_total(survey.usual_losses))
        # As the last record spelled its loss, or all the terms that are summed.
        self._loss_names = _total(survey.usual_losses) or survey.usual_losses or ["loss"]
        self._left_out = Counter[str]()
        self._last: Line | None = None  # that set the step
        self._offset = 0  # the steps of the earlier epochs, where a counter starts again in each
        self._began_late = False

    def of(self, lines: Iterable[Line]) -> Iterator[Record]:
        for line in lines:
            figures, losses, reason = line.figures, line.losses, self._why_not(line)
            if reason and not losses:
                continue
            broken = [figures[name] for name in losses if not math.isfinite(figures[name])]
            usual = [name for name in losses if name in self._usual]
            is_a_record = not reason and bool(_total(usual) if self._has_a_total_loss else usual)
            if reason:
                self._left_out[reason] += 1
                kept = () if line.is_running_mean else filter(is_evaluation, figures)
                figures = {name: figures[name] for name in kept}
            elif losses and not usual:
                self._left_out["under another name"] += 1
                figures = {name: one for name, one in figures.items() if name not in losses}
            if is_a_record:
                self._loss_names = _total(usual) or usual
            elif broken:  # a NaN is kept, whatever line it is on
                figures = figures | dict.fromkeys(self._loss_names, broken[0])
            if figures:
                yield figures | self._place(line, sets_the_step=not reason)

    def _why_not(self, line: Line) -> str | None:
        if line.is_running_mean:
            return "from a progress bar within an epoch"
        last = self._last
        position = line.step if self._axis == "step" else line.epoch
        if line.losses and self._axis != "record" and position is None:
            return f"with no {self._axis}"
        if line.losses and self._offset and self._counters[line.counter, line.total] < MIN_LINES:
            return "with another counter"  # which may not start again in each epoch
        if line.losses and self._axis == "epoch" and last and last.epoch == line.epoch:
            return "from another pass over data" if line.total and last.total != line.total else None
        if any(map(is_loss, line.figures)):
            return None
        # A library's own lines may count other steps than the script's do.
        shared = len(line.figures.keys() & last.figures.keys()) if last else len(line.figures)
        is_foreign = self._has_training and 2 * shared <= len(line.figures)
        return "with no loss" if self._axis != "step" or is_foreign else None

    def _place(self, line: Line, sets_the_step: bool) -> Record:
        epoch = {} if line.epoch is None else {"epoch": line.epoch}
        last = self._last
        if self._axis != "step":
            self._last = line if sets_the_step and line.losses else last
            return epoch | ({_ON_A_BAR: 1} if line.is_on_a_bar else {})
        if line.step is None or not sets_the_step:
            return {"step": self._offset + (last.step or 0) if last else 0}
        if line.losses or not self._has_training:
            if last and line.epoch is not None and last.epoch is not None and last.step is not None:
                if line.epoch > last.epoch and line.step <= last.step:
                    length = last.total or last.step + (line.step == 0)
                    self._offset += length * max(round(line.epoch - last.epoch), 1)
                elif line.epoch < last.epoch:
                    self._offset = 0
            self._began_late |= last is None and (line.epoch or 0) >= 2
            self._last = line
        return epoch | {"step": self._offset + line.step}

    def remarks(self) -> Iterator[str]:
        for reason, count in self._left_out.items():
            lines, were = ("lines", "were") if count > 1 else ("line", "was")
            yield f"{count:,} {lines} of a loss {reason} {were} left out"
        if self._began_late and self._offset:
            yield "steps count from the first epoch in the log"


def _total(losses: list[str]) -> list[str]:
    """The first that is a whole loss and no term of one, if any is."""
    return [name for name in losses if name_of(name) == "loss"][:1]


def _without_repeats(records: Iterable[Record], axis: str) -> Iterator[Record]:
    """A bar is drawn again, and every rank may print. The last value of a step wins, but never over a NaN."""
    held: Record = {}
    for record in records:
        may_repeat = record.pop(_ON_A_BAR, False) or axis == "step" or record == held
        if held and may_repeat and axis in held and held[axis] == record.get(axis):
            held |= {name: value for name, value in record.items() if math.isfinite(held.get(name, 0))}
        else:
            if held:
                yield held
            held = record
    if held:
        yield held
