"""What `nox -s docs` runs: gathers the pages for MkDocs, which wants them in one folder, and builds them."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tools.committed import BASELINE, PEERS
from trainwreck.bench.case import SHELVES
from trainwreck.bench.report.page import index_html
from trainwreck.bench.results import read_results

SITE = Path("out") / "site"
_LINK = re.compile(r"\]\(([^)#\s:]+)(?:#[^)]*)?\)")
_FIRST = ("symptoms.md", "detectors.md", "results.md", "scoreboard.md")
_REPORTS = {
    "Curves and findings": (BASELINE, "results/report.html"),
    "What each tool said": (PEERS, "results/peers.html"),
}


def stage_site(checkout: Path, stage: Path) -> Path:
    """Fills the empty folder `stage`, and returns the configuration in it."""
    checkout, source = checkout.resolve(), stage / "pages"
    manual = sorted(checkout.glob("docs/**/*.md"), key=lambda page: (page.name not in _FIRST, page))
    shelved = {shelf: sorted(checkout.glob(f"{shelf}/*/README.md")) for shelf in SHELVES}
    files = [checkout / "README.md", *manual, *(page for pages in shelved.values() for page in pages)]
    for file in files:  # grows by the files that the pages link to
        copy = source / file.relative_to(checkout)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
        for link in _LINK.findall(file.read_text(encoding="utf-8")) if file.suffix == ".md" else ():
            target = (file.parent / unquote(link)).resolve()
            if target.is_file() and target.is_relative_to(checkout) and target not in files:
                files.append(target)

    navigation: list[Any] = [{"Home": "README.md"}]
    navigation.append({"Manual": [str(page.relative_to(checkout)) for page in manual]})
    for shelf, pages in shelved.items():
        if pages:
            entries = [{page.parent.name: str(page.relative_to(checkout))} for page in pages]
            navigation.append({shelf.capitalize(): entries})
    for title, (results, report) in _REPORTS.items():
        if (checkout / results).exists():
            (source / report).parent.mkdir(exist_ok=True)
            (source / report).write_text(index_html(read_results(checkout / results)), encoding="utf-8")
            navigation.append({title: report})
    settings = {
        "site_name": "trainwreck",
        "docs_dir": source.name,
        "nav": navigation,
        "use_directory_urls": False,
        # The theme would fetch its highlighter from another host.
        "theme": {"name": "mkdocs", "highlightjs": False},
    }
    configuration = stage / "mkdocs.yml"
    configuration.write_text(json.dumps(settings), encoding="utf-8")  # JSON is YAML
    return configuration


def main() -> int:
    with tempfile.TemporaryDirectory() as stage:
        places = ["--config-file", str(stage_site(Path(), Path(stage))), "--site-dir", str(SITE.absolute())]
        status = subprocess.call([sys.executable, "-m", "mkdocs", "build", "--strict", *places])
    if not status:
        print(f"Built {SITE}. Search needs a server: python -m http.server --bind 127.0.0.1 -d {SITE}")
    return status


if __name__ == "__main__":
    sys.exit(main())
