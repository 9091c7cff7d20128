import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainwreck.errors import InputError
from trainwreck.run.logs.pasted import with_tables_as_text

LOSS = {500: 2.5, 1000: 2.25, 1500: 2.125}
HEADER = "<table><tr><th>Step</th><th>Training Loss</th></tr>"


def rows(form):
    return "".join(form.format(step, loss) for step, loss in LOSS.items())


ROWS = rows("<tr><td>{}</td><td>{}</td></tr>")


@pytest.mark.parametrize(
    "page",
    [
        HEADER + ROWS + "</table>",
        HEADER + ROWS.removesuffix("</tr>"),
        "<TABLE><TR><TH>Step<TH>Training<br>Loss" + rows("<TR><TD>{}<TD>{}") + "</TABLE>",
        HEADER
        + rows('<tr title="a > b">\n <td>\n  {}\n </td>\n <td title="1 > 0"><b>{}</b>&nbsp;</td></tr>'),
        HEADER + ROWS + "<!-- <tr><td>2000</td><td>9</td></tr> -->",
        HEADER + ROWS + "<script>add('<tr><td>2000</td><td>9</td></tr>')</script>",
        HEADER + "<![x]><![ 1>" + ROWS,
        HEADER + ROWS + "<tr><td>2000</td><td>2.",
        "<tr><th>Step</th><th>lr</th><th>norm</th><th>Loss</th></tr>"
        + rows('<tr><td>{}</td><td colspan="2"></td><td>{}</td></tr>'),
    ],
)
def test_a_table_is_read_as_a_browser_shows_it(curve, page):
    assert curve(page) == LOSS


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([*"<>!&#;[]-/?='\" 1\n", "<td", "<tr>", "</", "<![", " colspan=", "&#x", "9" * 50])
    )
)
def test_no_markup_after_a_table_raises_or_loses_its_rows(pieces):
    assert "1500\t2.125\n" in with_tables_as_text(HEADER + ROWS + "".join(pieces))


def test_a_character_reference_that_cannot_be_read_is_named(read):
    with pytest.raises(InputError, match="character reference"):
        read(f"{HEADER}&#{'9' * 5000};{ROWS}")
