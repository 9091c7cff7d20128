"""`trainwreck pairs`, and the committed table."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tools import pairs as table
from trainwreck.bench.pairs.catalogue import PAIRS, chosen_pairs
from trainwreck.bench.pairs.results import PairResult, PairResults, read_pairs
from trainwreck.errors import InputError

CHECKOUT = Path(__file__).parents[3]


def test_real_pairs_are_trained_and_gated(tmp_path):
    names = [
        "trainer/two-ranks",
        "trainer/replicas",
        "trainer/resumed",
        "classifier/accumulation",
        "dpo/padding-free",
    ]
    command = [
        sys.executable,
        "-m",
        "trainwreck",
        "pairs",
        *names,
        "--jobs",
        "1",
        "--out",
        tmp_path,
        "--json",
    ]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    found = {pair["id"]: (pair["verdict"], pair["stage"]) for pair in json.loads(ended.stdout)["pairs"]}
    assert found == {
        "trainer/two-ranks": ("same", None),
        "trainer/replicas": ("same", None),
        "trainer/resumed": ("same", None),
        "classifier/accumulation": ("differs", "loss"),
        "dpo/padding-free": ("skipped", None),
    }
    assert ended.returncode == 1
    assert not read_pairs(tmp_path).failures(read_pairs(CHECKOUT / table.COMMITTED / "pinned.json"))


@pytest.mark.parametrize(
    ("old", "new", "fails"),
    [
        (("same", None), ("differs", "loss"), True),
        (("same", None), ("error", None), True),
        (("differs", "loss"), ("differs", "data"), True),
        (("differs", "loss"), ("differs", "loss"), False),
        (("differs", "loss"), ("same", None), False),
    ],
)
def test_a_baseline_excuses_only_what_it_already_holds(old, new, fails):
    before, after = (
        PairResults(
            command="",
            date="",
            hardware="",
            versions={},
            pairs=[PairResult(id="a", verdict=verdict, stage=stage)],
        )
        for verdict, stage in (old, new)
    )
    assert bool(after.failures(before)) == fails


def test_a_library_takes_in_what_runs_on_it():
    assert {pair.trainer for pair in chosen_pairs([], "trl")} == {"sft", "dpo", "reward"}
    assert chosen_pairs([], "accelerate") == list(PAIRS)
    with pytest.raises(InputError, match="none of these pairs uses"):
        chosen_pairs(["classifier"], "trl")
    with pytest.raises(InputError, match="no pair 'pakced'"):
        chosen_pairs(["pakced"], None)


def test_the_table_is_that_of_the_committed_results():
    assert table.page(CHECKOUT) == (CHECKOUT / table.PAGE).read_text(encoding="utf-8")
    for file in (CHECKOUT / table.COMMITTED).glob("*.json"):
        assert [pair.id for pair in read_pairs(file).pairs] == [pair.id for pair in PAIRS]
