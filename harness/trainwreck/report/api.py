"""`trainwreck.diagnose`."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path

from trainwreck.analysis.defaults import Defaults, read_defaults
from trainwreck.analysis.diagnosis import Diagnosis, diagnose_runs, read_all
from trainwreck.analysis.jobs import choose_runs
from trainwreck.analysis.postable import diagnose_without_text
from trainwreck.detectors import known_detectors
from trainwreck.report.diagnosis_text import diagnosis_text
from trainwreck.run.logs import LogOptions
from trainwreck.run.model import LabelledRun
from trainwreck.run.redaction import without_text, without_tokens

# Without allow-same-origin, the page's script cannot reach the notebook, nor the notebook's the page.
_FRAME = (
    '<iframe sandbox="allow-scripts" title="trainwreck diagnosis" width="100%" height="720" '
    'style="border:0" srcdoc="{page}"></iframe>'
)


class PrintableDiagnosis(Diagnosis):
    """A diagnosis that keeps its runs, to show itself in any form."""

    _runs: Sequence[LabelledRun] = ()
    _path: str | None = None

    def __repr__(self) -> str:
        """The report itself, since a console shows the repr of a value."""
        return diagnosis_text(self)

    def to_markdown(self) -> str:
        """To paste into a bug report, with versions and settings."""
        from trainwreck.report.markdown import diagnosis_markdown

        return diagnosis_markdown(self, self._runs)

    def to_html(self) -> str:
        """The page, as one document that fetches nothing."""
        from trainwreck.report.page.document import render_page

        return render_page(self, [one.run for one in self._runs], self._path)

    def _repr_html_(self) -> str | None:
        """None for a copy made with `dataclasses.replace`, which has no curves. A notebook then shows the repr."""
        return _FRAME.format(page=html.escape(self.to_html())) if len(self._runs) == len(self.runs) else None


@dataclass(frozen=True)
class Opened:
    """The chosen runs of a path."""

    runs: list[LabelledRun]
    earlier: int
    defaults: Defaults

    @cached_property
    def shown(self) -> list[LabelledRun]:
        """As a report may show them."""
        if self.defaults.text:
            return self.runs
        return [replace(bare, run=without_tokens(bare.run)) for bare in map(without_text, self.runs)]

    def diagnose(self, ignore: Iterable[str] = ()) -> Diagnosis:
        judge = diagnose_runs if self.defaults.text else diagnose_without_text
        return replace(judge(self.runs, ignore=self.defaults.ignored(ignore)), earlier_runs=self.earlier)


def open_runs(
    path: str | PathLike[str], run: int | None, all_jobs: bool, options: LogOptions | None, text: bool | None
) -> Opened:
    defaults, options = read_defaults().overridden(text=text), options or LogOptions()
    if not (options.loss or options.columns):
        options = replace(options, loss=defaults.loss)
    return Opened(*choose_runs(read_all(path, options), run, all_jobs), defaults)


def diagnose(
    path: str | PathLike[str],
    *,
    ignore: Iterable[str] = (),
    options: LogOptions | None = None,
    text: bool | None = None,
    run: int | None = None,
    all_jobs: bool = False,
) -> PrintableDiagnosis:
    """Judge a recording, a log file, a Trainer output folder, a saved model, or standard input (`-`).

    `ignore` names detectors to leave out, and `options` settles what a log leaves ambiguous. With `text=False` the
    report is safe to post. Of a recording it judges the latest job, unless `run` or `all_jobs` says otherwise.
    `[tool.trainwreck]` in pyproject.toml gives the defaults. Raises InputError where `path` cannot be read.
    """
    ignore = known_detectors(ignore)  # a typing error is refused before the reading
    opened = open_runs(path, run, all_jobs, options, text)
    diagnosis = PrintableDiagnosis(**vars(opened.diagnose(ignore)))
    diagnosis._runs, diagnosis._path = opened.shown, _shown(path) if opened.defaults.text else None
    return diagnosis


def _shown(path: str | PathLike[str]) -> str:
    """A page is passed on, so it names no folder above the working one."""
    whole, here = Path(path).resolve(), Path.cwd()
    if fspath(path) == "-":
        return "standard input"
    return str(whole.relative_to(here)) if here in whole.parents else whole.name
