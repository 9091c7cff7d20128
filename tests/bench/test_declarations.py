"""Loading cases, and the commands that only read them."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from bench.made_cases import edit
from tools.pages import page_with
from trainwreck import __version__
from trainwreck.bench import sources
from trainwreck.bench.case import load_cases, reports
from trainwreck.detectors import DETECTORS
from trainwreck.errors import InputError

CHECKOUT = Path(__file__).parents[2]


def trainwreck(*arguments):
    """The command where no package of the extra `cases` can be imported."""
    absent = [*sources.TRAINING_LIBRARIES, "matplotlib"]
    light = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); from trainwreck.cli import main; main()"
    )
    return subprocess.run([sys.executable, "-c", light, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('family = "data"', 'family = "luck"', "family: Input should be"),
        ("begins = 3", "", "fault.begins: Field required"),
        ("begins = 3", "begins = 3\nbegin = 3", "fault.begin: Extra inputs"),
        ("at_most = 2", "at_most = 2\nat_least = 1", "outcome: give either at_most or at_least"),
        ("at_most = 2", "at_most = nan", "outcome.at_most"),
        ("[arms.fixed]", "[arms.mended]", r"\[arms.fixed\] is missing"),
        ("[arms.hope]", '[arms."../hope"]', "arms.../hope"),
        ("[arms.broken]", "[arms.healthy]", "fault: Extra inputs"),
        ("[fault]", "[fault", "line 12"),
    ],
)
def test_a_faulty_declaration_names_the_file_and_the_key(bench, old, new, said):
    edit(bench.add("faulty") / "case.toml", old, new)
    bench.add("sound")
    with pytest.raises(InputError, match=rf"faulty/case.toml: .*{said}"):
        load_cases(root=bench.root)
    assert [case.id for case in load_cases(["sound"], bench.root)] == ["sound"]


def test_a_control_has_one_arm(bench):
    edit(bench.add_control("calm") / "case.toml", "[arms.healthy]", '[arms.more]\nabout = ""\n[arms.healthy]')
    with pytest.raises(InputError, match="a control has the one arm"):
        load_cases(root=bench.root)


def test_every_shipped_folder_is_whole():
    for case in load_cases():
        assert case.is_control == (case.folder.parent.name == "controls"), case.id
        page_with(case.folder / "README.md", "")


def test_the_version_is_written_in_one_place_and_the_changelog_starts_with_it():
    assert (
        __version__
        not in (CHECKOUT / "CITATION.cff").read_text()
        + (CHECKOUT / "pyproject.toml").read_text().partition("[dependency-groups]")[0]
    )
    assert (CHECKOUT / "CHANGELOG.md").read_text().startswith(f"# Changelog\n\n## {__version__}\n")


def test_a_declaration_saved_on_windows_reads_the_same(bench):
    file = bench.add("made") / "case.toml"
    before = load_cases(root=bench.root)
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_cases(root=bench.root) == before


@pytest.mark.parametrize("command", ["cases", "explain"])
def test_an_unknown_name_gets_a_suggestion(bench, command):
    ended = bench.call(command, "mistral-spik")
    assert ended.returncode == 2
    assert "Did you mean mistral-spike?" in ended.stderr


def test_the_light_install_lists_and_explains_and_says_what_running_needs():
    listed = json.loads(trainwreck("list", "--json").stdout)
    assert [case["id"] for case in listed] == sorted(
        path.parent.name for path in CHECKOUT.glob("cases/*/case.toml")
    )
    assert {"id", "family", "fidelity", "source"} <= set(listed[0])
    assert listed[0]["id"] in trainwreck("list").stdout
    page = trainwreck("explain", "mistral-spike").stdout
    assert "## Fix" in page and "<!--" not in page
    assert DETECTORS[0].page.strip() in trainwreck("explain", DETECTORS[0].name).stdout
    refused = trainwreck("cases")
    assert refused.returncode == 2 and "[cases]" in refused.stderr


def test_start_up_imports_nothing_heavy():
    show = "import sys, trainwreck.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", show], capture_output=True, text=True, check=True).stdout
    assert not {"pydantic", "numpy", "rich", "torch"} & set(loaded.split())


def test_the_wheel_ships_the_cases_and_the_controls(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    show = "from trainwreck.bench.case import load_cases\nfor case in load_cases(): print(case.script)"
    found = subprocess.run([sys.executable, "-c", show], cwd=tmp_path, capture_output=True, text=True).stdout
    assert found.splitlines() == [
        str(tmp_path / "trainwreck" / case.script.relative_to(CHECKOUT.resolve())) for case in load_cases()
    ]
    assert (tmp_path / "trainwreck/bench/report/index.html.jinja").exists()
    assert not (tmp_path / "tools").exists()
    assert (tmp_path / "trainwreck/bench/template/case.toml").exists()
    assert "/controls/" in found


def test_the_fingerprint_follows_the_parts_of_the_kit_that_a_case_uses(bench, monkeypatch):
    kit = bench.home / "kit"
    kit.mkdir()
    (kit / "models.py").write_text("from trainwreck.kit import layers")
    (kit / "layers.py").write_text("from torch import nn")
    (kit / "unrelated.py").write_text("import peft")
    monkeypatch.setattr(sources, "KIT", kit)
    folder = bench.add("made", "from trainwreck.kit.models import tiny")
    assert sources.library_imports([folder]) == ["torch:nn"]
    before = sources.fingerprint(sources.training_files(folder))
    edit(kit / "unrelated.py", "peft", "trl")
    edit(kit / "layers.py", "from", '"""A docstring."""\n# A comment.\nfrom')
    assert sources.fingerprint(sources.training_files(folder)) == before
    edit(kit / "layers.py", "nn", "optim")
    assert sources.fingerprint(sources.training_files(folder)) != before


def test_a_revision_follows_the_training_and_the_scoring_and_not_the_wording(bench):
    folder = bench.add("made")
    seen = []
    for file, old, new in [
        ("README.md", "The cause", "A cause"),
        ("case.toml", "A made-up failure", "Another title"),
        ("case.toml", "at_most = 2", "at_most = 3"),
        ("case.toml", "begins = 3", "begins = 4"),
        ("train.py", "else 5", "else 6"),
    ]:
        before = sources.revision(*load_cases(root=bench.root))
        edit(folder / file, old, new)
        seen.append(sources.revision(*load_cases(root=bench.root)) != before)
    assert seen == [False, False, True, True, True]


def test_a_report_names_its_cases_with_the_likeliest_first_and_none_that_is_simulated():
    assert set(reports()) == {"mt5", "gemma", "pythia", "neox", "mistral"}
    for name, report in reports().items():
        lead, *_ = chosen = load_cases([name])
        assert [case.id for case in chosen] == report.cases
        assert lead.declared.fidelity != "simulated"
        assert bool(report.stack) == bool(lead.bites_on)


def test_a_report_whose_lead_is_fixed_upstream_gives_the_command_for_the_older_release(bench):
    bench.add("old", "outcome = 1", settings='bites_on = ["pytest<1"]')
    bench.add("other")
    (bench.root / "reports.toml").write_text('[thread]\ncases = ["old"]\nstack = "2024-10"')
    ended = bench.run("thread")
    assert ended.returncode == 0 and "nox -s cases -- old --stack 2024-10" in ended.stdout
    assert [case["id"] for case in bench.results()["cases"]] == ["old"]
