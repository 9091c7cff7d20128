"""What changes a case's revision, and how the revisions of an earlier release are treated."""

import pytest

from bench.made_results import case_result, results_of
from tools.pages import suite_sentence
from trainwreck.bench.case import Bound
from trainwreck.bench.comparison import compare
from trainwreck.bench.merging import merged
from trainwreck.bench.report.changes import comparison_markdown, comparison_text
from trainwreck.bench.sources import fingerprint
from trainwreck.errors import InputError

# Its tree differs between Python 3.11, 3.12 and 3.13.
SOURCE = r'''
"""A module."""
from . import text

class Rows(list, metaclass=type):
    def shown(self, width=3, *, fill=None, mark) -> str:
        merged = {**self.extra, "\U0001fae8": (1, 2.5, b"x", ...)}
        return f"{self!r:>{width}} a" "b" f"{width=}{{}} \N{BULLET} {fill:{width}.{width}f}" f"" u"c"
'''


@pytest.fixture
def digest(tmp_path):
    def of(source, name="train.py"):
        (tmp_path / name).write_text(source, encoding="utf-8")
        return fingerprint([tmp_path / name])

    return of


def test_the_fingerprint_is_the_same_on_every_python(digest):
    assert digest(SOURCE)[:16] == "9f6b995b3e2ccaab"


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("import text", "import text  # why", False),
        ('"""A module."""', "", False),
        ("-> str:", '-> str:\n        """Why."""', False),
        ('(1, 2.5, b"x", ...)', "(\n1, 25e-1, b'x', ...,\n)", False),
        (' a" "b"', ' ab"', False),
        ("\n", "\r\n", False),
        ("width=3", "width=3.0", True),
        ("width=3", 'width="3"', True),
        ("fill=None, mark", "fill, mark=None", True),
        ("from . import", "from .. import", True),
        ("!r", "!s", True),
        (' a" "b"', ' a" "# b"', True),
        ("        return", "    return", True),
    ],
)
def test_only_the_code_counts(digest, old, new, changes):
    assert old in SOURCE
    assert (digest(SOURCE) != digest(SOURCE.replace(old, new))) is changes


@pytest.mark.parametrize(("name", "text"), [("rows.txt", "a = 1"), ("train.py", "def (")])
def test_every_byte_counts_in_data_and_in_a_file_that_does_not_parse(digest, name, text):
    assert digest(text, name) != digest(f"{text} # more", name)


def revised(revision, covers, name="made", **changes):
    return case_result(name, **changes).model_copy(update={"revision": revision, "revision_covers": covers})


def changes_between(old, new):
    return [(change.weight, change.what) for change in compare(results_of(old), results_of(new)).changes]


@pytest.mark.parametrize("covers", ["text", "code"])
def test_another_revision_excuses_no_regression(covers):
    changes = changes_between(revised("a", covers), revised("b", "code", fixed=[5.0]))
    assert ("regression", "the fix stopped working") in changes
    assert (("note", "its script or its scoring was edited") in changes) is (covers == "code")


def test_revisions_of_an_earlier_release_are_not_taken_for_edits():
    comparison = compare(results_of(revised("a", "text")), results_of(revised("b", "code")))
    assert comparison.changes == ()
    for report in (comparison_text, comparison_markdown):
        assert "For 1 of them an edit to the script would not show" in report(comparison)


def test_a_loosened_bound_shows_whatever_the_revisions_cover():
    loose = revised("b", "code", bound=Bound(at_most=4.0), fixed=[3.0])
    assert changes_between(revised("a", "text"), loose) == [("note", "its script or its scoring was edited")]


def test_shards_merge_only_with_those_of_their_own_release():
    def shard(index, covers):
        results = results_of(revised("a", covers, f"case-{index}"))
        environment = results.environment.model_copy(update={"shard": (index, 2)})
        return results.model_copy(update={"environment": environment})

    assert len(merged([shard(1, "text"), shard(2, "text")]).cases) == 2
    with pytest.raises(InputError, match="different releases"):
        merged([shard(1, "text"), shard(2, "code")])


def test_a_page_names_the_suite_that_it_was_measured_on():
    old, new = results_of(revised("a", "text")), results_of(revised("b", "code"))
    assert suite_sentence([new], new) == f"Measured on suite {new.suite}."
    assert (
        suite_sentence([old, old], new)
        == f"Measured on suite {old.suite}, while the baseline is of suite {new.suite}."
    )
