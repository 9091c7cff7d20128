"""Writes the reports of a run. index.html is one file that works offline and holds no script."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup

from trainwreck.bench.case import shipped
from trainwreck.bench.comparison import Comparison
from trainwreck.bench.folder import COMPARISON
from trainwreck.bench.machine import cores
from trainwreck.bench.processes import side_by_side
from trainwreck.bench.report import scoreboard, wording
from trainwreck.bench.report.changes import comparison_markdown
from trainwreck.bench.report.junit import junit_xml
from trainwreck.bench.report.plot import arms_svg
from trainwreck.bench.results import GENERATOR, CaseResult, Results, results_json
from trainwreck.errors import InputError
from trainwreck.report.page.embedding import prose
from trainwreck.report.text import plain

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"prose": prose, "plain": plain}
_MARKDOWN = MarkdownIt("js-default").disable("image")  # which escapes HTML
for _rule in ("link_open", "link_close"):  # a link leaves only its text
    _MARKDOWN.add_render_rule(_rule, lambda *_: "")
_REMEDY = re.compile(
    r"^## (?:Fix|Why it is healthy) *$((?:```.*?```|.)*?)(?=^## |\Z)", re.MULTILINE | re.DOTALL
)
_CODE, _FLAG = re.compile(r"<code\b.*?</code>", re.DOTALL), re.compile(r"(?<=[\s>])--[\w-]+")
_PAGE = _TEMPLATES.get_template("index.html.jinja")
_WORTH_A_POOL = 20  # plots


def write_reports(
    results: Results, out: Path, comparison: Comparison | None = None, folders: Iterable[Path] | None = None
) -> None:
    """`folders` are those of the cases, where they may be other than the shipped ones."""
    if folders is None:
        folders = (shelf / case.id for shelf in shipped() for case in results.everything)
    try:
        (out / "results.json").write_text(results_json(results), encoding="utf-8")
        (out / "junit.xml").write_text(junit_xml(results), encoding="utf-8")
        (out / "index.html").write_text(index_html(results, folders), encoding="utf-8")
        if comparison:
            (out / COMPARISON).write_text(comparison_markdown(comparison), encoding="utf-8")
        else:
            (out / COMPARISON).unlink(missing_ok=True)  # an earlier run's would pass for this one's
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from error


def index_html(
    results: Results,
    folders: Iterable[Path] = (),
    draw: Callable[[CaseResult], str] | None = None,
    site_title: str | None = None,
) -> str:
    """`folders` are the cases' own. Only on the site can the page link to others: CI uploads it alone."""
    finished = [case for case in results.everything if any(map(case.finished, case.arms))]
    jobs = min(results.environment.jobs, cores()) if len(finished) >= _WORTH_A_POOL and not draw else 1
    plots = side_by_side(draw or arms_svg, finished, jobs)
    page = _PAGE.render(
        results=results,
        site_title=site_title,
        remedies={folder.name: text for folder in folders if (text := _remedy(folder / "README.md"))},
        plots={case.id: Markup(plot) for case, plot in zip(finished, plots, strict=True)},
        wording=wording,
        scoreboard=scoreboard,
        generator=GENERATOR,
    )
    # A browser would break a line inside a flag.
    return _CODE.sub(lambda code: _FLAG.sub(r'<span class="flag">\g<0></span>', code[0]), page)


def _remedy(readme: Path) -> Markup:
    """A case's fix, or why a control needs none."""
    try:
        found = _REMEDY.search(readme.read_text(encoding="utf-8", errors="replace"))
    except OSError:
        found = None
    lines = found[1].expandtabs(4).splitlines() if found else []
    return Markup(_MARKDOWN.render("\n".join(map(plain, lines))))
