"""What users wrote against an earlier release still runs. Never edit these samples: add to them."""

import inspect
import pkgutil
from pathlib import Path

import pytest

from bench.made_cases import Bench

HERE = Path(__file__).parent
NAMES = [line.split() for line in (HERE / "names-0.1.0.txt").read_text().splitlines()[1:]]


def can_be_called_as_before(function, released):
    """In `released`, `name=` had a default. Arguments that were added since must have one."""
    now = inspect.signature(function).parameters.values()
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    spelled = {p: stars.get(p.kind, "") + p.name + ("" if p.default is p.empty else "=") for p in now}
    by_position = [text.rstrip("=") for p, text in spelled.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    order = [text.rstrip("=") for text in released if text.rstrip("=") in by_position]
    return (
        all(text in spelled.values() or f"{text}=" in spelled.values() for text in released)
        and all(text in released or text.endswith("=") or "*" in text for text in spelled.values())
        and by_position[: len(order)] == order
    )


@pytest.mark.parametrize("line", NAMES, ids=lambda line: line[0])
def test_a_released_name_is_where_it_was_and_takes_the_same_arguments(line):
    name, *arguments = line
    found = pkgutil.resolve_name(name)
    assert not arguments or can_be_called_as_before(found, arguments), inspect.signature(found)


def test_cases_written_against_the_released_kit_behave_as_they_declare(tmp_path):
    bench = Bench(tmp_path)
    bench.root = HERE / "cases-0.1.0"
    ended = bench.run()
    assert ended.returncode == 0, ended.stdout
    results = bench.results()
    assert {case["id"]: case["status"] for case in results["cases"] + results["controls"]} == {
        "adapter-loaded-frozen": "reproduced",
        "best-checkpoint-is-worst": "fixed-upstream",
        "healthy-hot-rate": "reproduced",
    }
