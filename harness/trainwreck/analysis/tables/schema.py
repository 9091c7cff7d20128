"""Each table's columns, and how its rows come from a run."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from trainwreck.analysis.diagnosis import Diagnosis, finding_json, source_of
from trainwreck.analysis.settings import at_default, settings_of
from trainwreck.analysis.tables.samples import sample_rows, token_rows
from trainwreck.analysis.tables.tensors import tensor_rows
from trainwreck.analysis.tables.values import Fields, Row, column, scalar
from trainwreck.run.measurements.context import Place
from trainwreck.run.model import LabelledRun, Run
from trainwreck.run.records.base import Named
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.call import Call
from trainwreck.run.records.data import Data
from trainwreck.run.records.graph import Graph
from trainwreck.run.records.probe import Probe
from trainwreck.run.records.state import State

CURVES = ("loss", "eval_loss", "grad_norm", "learning_rate", "loss_scale", "skipped")


@dataclass(frozen=True)
class Source:
    """One run, and what a query needs of it."""

    number: int
    labelled: LabelledRun
    columns: Collection[str]  # that the query reads. Costly ones that it does not may be left NULL
    diagnosis: Callable[[], Diagnosis]  # of all the runs. Judging takes time, so it is asked for

    @property
    def run(self) -> Run:
        return self.labelled.run


@dataclass(frozen=True)
class Table:
    columns: list[str]  # after `run`, with which every table begins
    rows: Callable[[Source], Iterable[Row]]


def _long(columns: str, rows: Callable[[Source], Iterable[Row]]) -> Table:
    """It grows with every step, so its rows come ready for SQLite."""
    return Table(columns.split(), rows)


def _short(columns: str, rows: Callable[[Source], Iterable[Fields]]) -> Table:
    """Its rows come by name. The column `stage=name` is called `stage`, and holds the field `name`."""
    names, fields = ([one.split("=")[side] for one in columns.split()] for side in (0, -1))
    return Table(
        names, lambda source: (tuple(scalar(row.get(key)) for key in fields) for row in rows(source))
    )


def _runs(source: Source) -> Iterator[Fields]:
    run = source.run
    endings = ", ".join(dict.fromkeys(rank.ending.exception or rank.ending.how for rank in run.ranks))
    extent = {"last_step": run.last_step, "ranks": len(run.ranks) or None, "ending": endings or None}
    yield vars(source.labelled) | extent | {"source": source_of(run)}


def _steps(source: Source) -> Iterable[Row]:
    curves = [source.run.curve(name) for name in CURVES]
    numbers = np.unique(np.concatenate([curve.steps for curve in curves]))
    columns = [np.full(len(numbers), None, object) for _ in curves]
    for values, curve in zip(columns, curves, strict=True):
        values[numbers.searchsorted(curve.steps)] = column(curve.values)
    return zip(numbers.tolist(), *columns, strict=True)


def _metrics(source: Source) -> Iterator[Row]:
    for name, series in (source.run.logged if source.run.ranks else source.run.curves).items():
        yield from zip(series.steps.tolist(), repeat(scalar(name)), column(series.values), strict=False)


def _layers(source: Source) -> Iterator[Row]:
    if measured := source.run.layer_gradients:
        for step, norms in zip(measured.steps.tolist(), measured.norms, strict=True):
            yield from zip(repeat(step), measured.layers, column(norms), strict=False)


def _records(kind: type[Named | Batch]) -> Callable[[Source], Iterable[Fields]]:
    return lambda source: (vars(one) | {"details": one.details or None} for one in source.run.events_of(kind))


def _calls(source: Source) -> Iterator[Fields]:
    """An older recording has only the place of each first call."""
    places = [vars(place) | {"name": place.role} for place in source.run.events_of(Place)]
    for call in list(_records(Call)(source)) or places:
        yield call | {"source": " ".join(call["source"]) if call["source"] else None}


def _graph(source: Source) -> Iterator[Fields]:
    for graph in source.run.events_of(Graph):
        for index, node in enumerate(graph.nodes):
            yield (
                vars(graph) | vars(node) | {"node": index, "constant": node.constant and node.constant.value}
            )


def _modules(source: Source) -> Iterable[Fields]:
    return (vars(state) | vars(module) for state in source.run.events_of(State) for module in state.modules)


def _settings(source: Source) -> Iterator[Fields]:
    is_default = at_default(source.run)
    for name, value in sorted(settings_of(source.run).items()):
        yield {"name": name, "value": value, "is_default": is_default.get(name)}


def _findings(source: Source) -> Iterable[Fields]:
    findings = (finding_json(one) for one in source.diagnosis().findings if one.run == source.number)
    return (finding | (finding["location"] or {}) for finding in findings)


def _events(source: Source) -> Iterator[Fields]:
    for event in source.run.events:
        if not isinstance(event, Batch | State | Graph | Named):  # which have tables of their own
            yield vars(event) | {"kind": event.kind, "data": event.measurements()}


TABLES = {
    "runs": _short("job name=label source last_step ranks ending", _runs),
    "steps": Table(["step", *CURVES], _steps),
    "metrics": _long("step name value", _metrics),
    "samples": _long(
        "phase step rank row length supervised loss text target prediction",
        lambda source: sample_rows(source.run, {"text", "target", "prediction"} & set(source.columns)),
    ),
    "tokens": _long("step rank row sample position id text supervised loss", lambda one: token_rows(one.run)),
    "layers": _long("step layer grad_norm", _layers),
    "tensors": _short(
        "phase step name shape size dtype trainable rms grad_norm moved line",
        lambda one: tensor_rows(one.run),
    ),
    "calls": _short("step rank call=name file line source details", _calls),
    "stages": _short("step rank stage=name rows_in rows_out file line details", _records(Data)),
    "probes": _short("step rank probe=name moved noise module details", _records(Probe)),
    "batches": _short("phase step rank number source shape loss inputs details", _records(Batch)),
    "graph": _short(
        "step rank node operation shape inputs is_output is_parameter attributes constant", _graph
    ),
    "modules": _short("phase=moment step rank name class=class_name role training", _modules),
    "settings": _short("name value is_default", _settings),
    "findings": _short("detector kind severity step rank message fix setting file line evidence", _findings),
    "events": _short("step rank kind data", _events),
}
