"""From a real watched run to the line of the data file that made its loss spike."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

JUNK = "Zq9 <script>XK7</script> \x1b[2J VW$#@ 0x1F3A Jü世界 QPZ 5%& lkj0 ~~ 77YX#q zzV; B4W^ =Kx9| 3Qv"
JUNK_LINE = 701
WORDS = ["amber", "bridge", "candle", "dune", "ember", "fjord", "grove", "harbour", "island", "juniper"]


def trainwreck(folder, *arguments):
    line = [sys.executable, "-m", "trainwreck", *arguments]
    return subprocess.run(line, cwd=folder, capture_output=True, encoding="utf-8")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    rows = [
        {"text": " ".join(random.Random(n).choices(WORDS, k=12)), "keep": n % 7 != 1} for n in range(1200)
    ]
    rows[JUNK_LINE - 1]["text"] = JUNK
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = trainwreck(folder, "watch", str(Path(__file__).with_name("joining_script.py")), "rows.jsonl")
    assert result.returncode == 0, result.stderr
    return folder


def test_inspect_leads_to_the_line_of_the_data_file(folder):
    document = json.loads(trainwreck(folder, "inspect", "--data", "rows.jsonl", "--json").stdout)
    worst = document["samples"][0]
    assert (worst["sources"][0]["line"], worst["sources"][0]["row"]) == (JUNK_LINE, JUNK_LINE - 1)
    assert sum(sample["share"] for sample in document["samples"]) == pytest.approx(1)

    text = trainwreck(folder, "inspect", "--data", "rows.jsonl").stdout
    assert f"Source: line {JUNK_LINE} " in text
    assert "\x1b" not in text


def test_the_page_holds_the_step_that_inspect_shows(folder):
    step = json.loads(trainwreck(folder, "inspect", "--json").stdout)["step"]
    assert trainwreck(folder, "diagnose", "--html", "page.html").returncode in (0, 1)
    page = (folder / "page.html").read_text(encoding="utf-8")
    [run] = json.loads(page.partition('id="data">')[2].partition("</script>")[0])
    assert run["steps"][0]["step"] == step
    assert [line["name"] for line in run["charts"][0]["lines"]] == ["loss"]
    assert len(run["layers"]["layers"]) >= 2
