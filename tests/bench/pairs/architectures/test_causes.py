"""The known causes, the gate, and the committed results."""

from pathlib import Path

import pytest

from tools import architectures as pages
from trainwreck.bench.pairs.architectures.catalogue import CAUSAL, PROPERTIES
from trainwreck.bench.pairs.architectures.causes import causes_of, explained, known_causes
from trainwreck.bench.pairs.architectures.report import coverage
from trainwreck.bench.pairs.architectures.result import ArchitectureResult
from trainwreck.bench.pairs.results import read_pairs

CHECKOUT = Path(__file__).parents[4]
COMMITTED = read_pairs(CHECKOUT / pages.COMMITTED).architectures


def result(verdict, detail=None, model_type="bart", name="padding"):
    return ArchitectureResult(
        model_type=model_type, head=CAUSAL, property=name, verdict=verdict, detail=detail
    )


def test_a_known_cause_hides_no_new_difference():
    known = "left padding moves the tokens in BartLearnedPositionalEmbedding"
    assert explained(result("differs", known)).verdict == "by-design"
    for new in (
        result("differs", f"right padding is read by BartAttention; {known}"),
        result("differs", known.replace("in Bart", "in BartAttention, Bart")),
        result("differs", known.replace("Bart", "Llama"), "llama"),
    ):
        assert (explained(new).verdict, explained(new).cause) == ("differs", None)


def test_a_test_that_raises_gets_its_cause_and_is_no_pass():
    error = "raises AttributeError: 'tuple' object has no attribute 'dtype'"
    known, new = (explained(result("unsupported", error, kind, "adapter")) for kind in ("llama4", "llama"))
    assert (known.verdict, known.cause) == ("unsupported", "adapter-on-a-special-linear")
    assert (new.verdict, new.cause) == ("unsupported", None)


@pytest.mark.parametrize(
    ("old", "new", "fails"),
    [
        (None, result("differs", "a"), True),
        (None, result("unbuilt"), False),
        (result("same"), result("differs", "a"), True),
        (result("same"), result("by-design", "a"), True),
        (result("same"), result("unbuilt"), True),
        (result("same"), result("unsupported"), True),
        (result("differs", "a"), result("differs", "b"), True),
        (result("differs", "a"), result("differs", "a"), False),
        (result("differs", "a"), result("same"), False),
        (result("unbuilt"), result("unbuilt"), False),
    ],
)
def test_a_baseline_excuses_only_what_it_holds(old, new, fails):
    assert new.is_worse_than(old) == fails


def test_every_committed_difference_has_a_cause_and_a_line():
    different = [one for one in COMMITTED if one.verdict in ("differs", "by-design") or one.has_raised()]
    assert [one.key() for one in different if explained(one) != one or not one.cause] == []
    assert all(one.source or known_causes()[one.cause].source for one in different)
    assert {cause.id for one in different for cause in causes_of(one)} == set(known_causes())


def test_every_bug_has_a_report_or_a_script_that_shows_it():
    for cause in known_causes().values():
        assert set(cause.evidence) <= set(PROPERTIES)
        assert not cause.case or (CHECKOUT / "cases" / cause.case / "case.toml").is_file()
        if not (cause.by_design or cause.report):
            assert cause.title and cause.fix and (CHECKOUT / pages.UPSTREAM / f"{cause.id}.py").is_file(), (
                cause.id
            )


def test_most_types_of_each_head_are_built():
    for head, built, without_images, total in coverage(COMMITTED):
        assert (built - without_images) / total >= (0.9 if head == CAUSAL else 0.8), head


def test_the_pages_are_those_of_the_committed_results():
    for page, text in pages.pages(CHECKOUT).items():
        assert (CHECKOUT / page).read_text(encoding="utf-8") == text
