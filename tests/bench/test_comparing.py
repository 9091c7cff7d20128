"""`trainwreck compare`, and `trainwreck cases --baseline`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.made_cases import edit
from bench.made_results import case_result, results_of
from trainwreck.bench.comparison import compare
from trainwreck.bench.report.changes import comparison_markdown, comparison_text
from trainwreck.bench.results import results_json
from trainwreck.bench.scoring import Alarm, score_case, surprises

CAUSE = "outlier-samples"


def made(broken=(5.0,), fixed=(1.0,), missed=(), false=(), crashed=None, **attempts):
    """A case scored by the real rule. `missed` and `false` are seeds, and `crashed` is an arm."""
    case = case_result(broken=broken, fixed=fixed, **attempts)
    alarms = {
        "broken": {seed: [] if seed in missed else [Alarm(CAUSE, CAUSE, 0)] for seed in range(len(broken))},
        "fixed": {seed: [Alarm("spike", None)] if seed in false else [] for seed in range(len(fixed))},
    }
    for run in case.runs:
        for alarm in alarms.get(run.arm, {}).get(run.seed, ()):
            kind = "cause" if alarm.cause else "symptom"
            run.findings.append({"detector": alarm.kind, "kind": kind, "severity": "error"})
    crash = {"error": "ValueError", "outcome": None, "met": None}
    runs = [run.model_copy(update=crash) if run.arm == crashed else run for run in case.runs]
    status = "error" if crashed else "not-reproduced" if surprises(case) else "reproduced"
    score = score_case(case, {(arm, seed): found for arm in alarms for seed, found in alarms[arm].items()})
    score = score.blank("error") if crashed else score
    return case.model_copy(update={"status": status, "runs": runs, "tools": {"trainwreck": score}})


def five(**changes):
    return made(**{"broken": [5, 6, 7, 5, 6], "fixed": [1, 1.2, 1.9, 1, 1], "hope": [4] * 5} | changes)


def regressions(old, new, for_library=False):
    found = compare(results_of(old), results_of(new), for_library)
    return [change.what for change in found.changes if change.weight == "regression"]


UNPREPARED = made().model_copy(update={"status": "error", "runs": []})
SKIPPED = made().model_copy(update={"status": "skipped", "runs": []})
LOST = ["trainwreck lost the catch", "trainwreck lost the cause"]
ALARM = ["trainwreck has a new false alarm"]


@pytest.mark.parametrize(
    ("old", "new", "for_the_suite", "for_a_library"),
    [
        (made(), made(), [], []),
        (made(), made(broken=[9], fixed=[1.9]), [], []),
        (made(), made(broken=[1], missed=[0]), ["stopped reproducing"], []),
        (made(), made(broken=[1]), ["stopped reproducing"], []),
        (made(broken=[1]), made(), [], ["started reproducing"]),
        (made(), made(fixed=[4]), ["the fix stopped working"], ["the fix stopped working"]),
        (made(), made(fixed=[None]), ["the fix stopped working"], ["the fix stopped working"]),
        (made(fixed=[4]), made(), [], []),
        (made(fixed=[4]), made(fixed=[4]), [], []),
        (made(hope=[4]), made(hope=[1]), ["`hope` started working"], []),
        (made(), made(missed=[0]), LOST, []),
        (made(), made(false=[0]), ALARM, ALARM),
        (made(), made(crashed="broken"), ["`broken` now ends in an error"], []),
        (made(crashed="broken"), made(), [], ["started reproducing"]),
        (made(), made(crashed="fixed"), ["`fixed` now ends in an error"], ["`fixed` now ends in an error"]),
        (made(), UNPREPARED, ["was reproduced, is error"], ["was reproduced, is error"]),
        (made(), SKIPPED, [], []),
        (SKIPPED, made(fixed=[4]), ["has no baseline"], []),
        # Just across the bound, from just inside it, and from far inside it.
        (five(), made(fixed=[2.05]), [], []),
        (made(), made(fixed=[2.05]), ["the fix stopped working"], ["the fix stopped working"]),
        (made(broken=[1e6]), made(broken=[1e6], fixed=[9]), *[["the fix stopped working"]] * 2),
        # One seed without attempts against five with, and the reverse.
        (five(), made(missed=[0]), LOST, []),
        (five(), made(false=[0]), ALARM, ALARM),
        (five(missed=[3], false=[3]), made(missed=[0], false=[0]), [], []),
        (five(false=[3]), five(false=[0, 1, 3]), ALARM, ALARM),
        (made(), five(missed=[3], false=[3], hope=[1] * 5), [], []),
        (made(), five(missed=[0]), LOST, []),
    ],
)
def test_what_counts_as_a_regression(old, new, for_the_suite, for_a_library):
    assert regressions(old, new) == for_the_suite
    assert regressions(old, new, for_library=True) == for_a_library


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(*[st.floats(0, 4)] * 3), min_size=1, max_size=5),
    *[st.sets(st.integers(0, 4))] * 2,
    st.integers(1, 5),
    st.floats(0.99, 1.01),
)
def test_fewer_seeds_and_rounding_never_regress(outcomes, missed, false, seeds, drift):
    broken, fixed, hope = zip(*outcomes, strict=True)
    whole = made(broken, fixed, missed, false, hope=hope)
    part = made(*([value * drift for value in arm[:seeds]] for arm in (broken, fixed)), missed, false)
    for for_library in (False, True):
        assert regressions(whole, part, for_library) == regressions(part, whole, for_library) == []


@pytest.mark.parametrize(
    ("old", "new", "drifted"),
    [
        (made(), made(fixed=[1.9]), ["fixed"]),
        (made(), made(broken=[2.2]), ["broken"]),
        (made(), made(broken=[5.5], fixed=[1.2]), []),
        (five(), made(fixed=[1.9]), []),  # as another seed did
        (made(), made(fixed=[4]), []),  # that is a regression, and is reported once
    ],
)
def test_a_far_drift_on_one_side_of_the_bound_is_noted(old, new, drifted):
    changes = compare(results_of(old), results_of(new), for_library=True).changes
    found = [(change.weight, change.what.split("`")[1]) for change in changes if "drifted" in change.what]
    assert found == [("note", arm) for arm in drifted]


def test_a_logs_words_stay_words():
    reason = "![x](http://x) @all `<b>` | \x1b[2J"
    found = compare(results_of(made()), results_of(UNPREPARED.model_copy(update={"reason": reason})))
    assert r"| `![x](http://x) @all '<b>' \| \x1b[2J` |" in comparison_markdown(found)
    assert "\x1b" not in comparison_text(found)


def test_the_command(bench):
    old, new = bench.home / "old.json", bench.home / "new.json"
    old.write_text(results_json(results_of(made(), case_result("other"))))
    new.write_text(results_json(results_of(made(fixed=[4]))).replace("2.13.0", "3.0"))
    assert bench.call("compare", old, old).returncode == 0
    ended = bench.call("compare", old, new, "--markdown", "pull.md")
    assert ended.returncode == 1
    for said in ("made: the fix stopped working", "torch: 2.13.0, now 3.0", "Only in the old results: other"):
        assert said in ended.stdout
    written = (bench.home / "pull.md").read_text()
    assert "| **regression** | `made` | the fix stopped working |" in written
    assert bench.call("compare", old, new, "--markdown", "-").stdout.strip() == written.strip()

    for text, said in [
        (old.read_text().replace('"cpu"', '"cuda"'), "cannot be compared"),
        (results_json(results_of(case_result("third"))), "nothing to compare"),
        ("{}", "not a results.json"),
        ("{", "not a results.json"),
    ]:
        new.write_text(text)
        ended = bench.call("compare", old, new)
        assert ended.returncode == 2 and said in ended.stderr
    assert bench.call("compare", old, "absent.json").returncode == 2
    assert bench.call("compare", old, old, "--markdown", old).returncode == 2


def test_a_librarys_gate_fails_on_a_regression_and_not_on_a_fixed_bug(bench):
    theirs = bench.add("theirs")
    edit(theirs / "case.toml", "libraries = []", 'libraries = ["trl"]')
    bench.add("other")
    assert bench.run("--out", "base").returncode == 0
    bench.take_starts()
    assert "Did you mean trl?" in bench.run("--library", "tlr").stderr
    assert bench.run("--baseline", "absent.json").returncode == 2
    assert bench.take_starts() == []

    edit(theirs / "train.py", "else 5", "else 1")
    assert bench.run("--library", "transformers", "--baseline", "base").returncode == 0
    assert {start.split()[0] for start in bench.take_starts()} == {"theirs"}
    assert "| improvement | `theirs` | stopped reproducing |" in (bench.out / "comparison.md").read_text()
    assert bench.run("--baseline", "base", "--resume").returncode == 1

    edit(theirs / "train.py", "(1 if", "(7 if")
    assert bench.run("--library", "trl", "--baseline", "base").returncode == 1
    bench.run("--resume")
    assert not (bench.out / "comparison.md").exists()
