"""Chooses which of a log's columns are its training loss, its evaluation loss and its other figures."""

import re
from collections.abc import Mapping

import numpy as np

from trainwreck.errors import InputError
from trainwreck.run.logs.names import JUDGED, canonical, is_evaluation, is_evidence, is_loss, spelling_of
from trainwreck.run.logs.options import LogOptions
from trainwreck.run.logs.sheet import Column, Sheet
from trainwreck.run.model import Floats

MIN_STAGE = 3  # records
_RIVAL = re.compile(r"(^|_)(d|disc|discriminator)(_|$)")


def named(
    raw_columns: Mapping[str, Column], sheet: Sheet, options: LogOptions, remarks: list[str]
) -> dict[str, Column]:
    """The fullest of several spellings wins. That also passes over Trainer's final mean, `train_loss`."""
    ranked = sorted(raw_columns, key=lambda raw: (len(raw_columns[raw]), -canonical(raw)[1]))
    columns = {canonical(raw)[0]: raw_columns[raw] for raw in ranked}
    if options.loss:
        return columns | {"loss": _chosen(raw_columns, options.loss)}
    for name in ("loss", "eval_loss"):
        for raw in reversed([raw for raw in ranked if canonical(raw)[0] == name][:-1]):
            columns[name] = _joined(columns[name], raw, raw_columns[raw], sheet, remarks)
        losses = [one for one in columns if is_loss(one) and one not in JUDGED]
        terms = [one for one in losses if is_evaluation(one) == (name == "eval_loss")]
        if name == "loss" and name in columns and sheet.nans_are_measured:
            for term in (one for one in terms if not np.isin(columns[one].rows, columns[name].rows).any()):
                columns[name] = _joined(columns[name], term, columns[term], sheet, remarks)
        if name not in columns and terms:
            columns |= _from_terms(name, terms, columns, sheet, remarks)
    if "value" in columns and not any(map(is_evidence, columns)):
        remarks.append("'value' read as the training loss")
        columns["loss"] = columns.pop("value")
    return columns


def _chosen(raw_columns: Mapping[str, Column], wanted: str) -> Column:
    """By its name in the file, or by the name that an error has offered."""
    for spelled in (spelling_of, lambda raw: spelling_of(canonical(raw)[0])):
        if found := [raw for raw in raw_columns if spelled(raw) == spelling_of(wanted)]:
            return raw_columns[found[0]]
    raise InputError(f"has no figure named {wanted!r}, only {_listed(list(raw_columns))}.")


def _joined(main: Column, raw: str, other: Column, sheet: Sheet, remarks: list[str]) -> Column:
    """Another stage of the run may spell its loss otherwise. Among the records of `main`, it is another figure."""
    outside = (other.rows < main.rows[0]) | (other.rows > main.rows[-1])
    real = np.isfinite(other.values) | sheet.nans_are_measured
    taken = outside & (np.count_nonzero(outside & real) >= MIN_STAGE)
    if sheet.nans_are_measured:
        taken |= ~np.isfinite(other.values)
    if (left := np.count_nonzero(real & ~taken)) >= MIN_STAGE:
        remarks.append(f"{left:,} records of {raw!r} were left out, for a loss that is logged more often")
    kept = ~np.isin(main.rows, other.rows[taken])
    rows = np.r_[main.rows[kept], other.rows[taken]]
    order = np.argsort(rows, kind="stable")
    return Column(rows[order], np.r_[main.values[kept], other.values[taken]][order])


def _from_terms(
    name: str, terms: list[str], columns: dict[str, Column], sheet: Sheet, remarks: list[str]
) -> dict[str, Column]:
    is_training = name == "loss"
    if len(terms) == 1 and is_training:
        remarks.append(f"'{terms[0]}' read as the training loss")
        return {name: columns.pop(terms[0])}
    parts = [_steps_of(columns[term], columns.get("step")) for term in terms]
    line_up = all(np.array_equal(part, parts[0]) for part in parts)
    if is_training and not line_up:
        raise InputError(
            f"is ambiguous: any of {_listed(terms)} may be the training loss. Choose with --loss."
        )
    # Otherwise they may be of several data sets, and detectors know those by their prefix.
    mirror_training = len(terms) > 1 and set(map(_without_split, terms)) <= set(map(spelling_of, columns))
    if not line_up or not (is_training or mirror_training):
        return {}
    if any(_RIVAL.search(spelling_of(term)) for term in terms):
        sheet.settings["adversarial"] = True
    what = "training" if is_training else "evaluation"
    remarks.append(f"the {what} loss is the sum of {_listed(sorted(terms))}")
    with np.errstate(invalid="ignore", over="ignore"):
        total = Column(columns[terms[0]].rows, np.sum([columns[term].values for term in terms], axis=0))
    for term in () if is_training else terms:  # or each would be judged as an evaluation of its own
        columns[f"term_{term}"] = columns.pop(term)
    return {name: total}


def _steps_of(column: Column, steps: Column | None) -> Floats:
    """An event file has a row for each value, and a table one for each step."""
    if steps is None:
        return column.rows.astype(np.float64)
    return steps.values[np.minimum(np.searchsorted(steps.rows, column.rows), len(steps) - 1)]


def _without_split(name: str) -> str:
    return spelling_of(name).partition("_")[2]


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:12]))
