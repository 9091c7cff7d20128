import csv
import gzip
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from report.made_runs import sample_of
from trainwreck.analysis.sources import rows as rows_module
from trainwreck.analysis.sources.attribution import find_sources
from trainwreck.analysis.sources.rows import Row, read_rows
from trainwreck.analysis.sources.search import find_rows
from trainwreck.errors import InputError

PREAMBLE = "Below is an instruction that describes a task. Write a response that completes the request."
VOCABULARY = "amber bridge candle dune ember fjord grove harbour island juniper kettle lantern meadow north"


def sentence(seed, words=24):
    return " ".join(random.Random(seed).choices(VOCABULARY.split(), k=words)).capitalize() + "."


RECORDS = [{"question": sentence(n, 8), "answer": f'{sentence(-n - 1)}\n"Café", {n}'} for n in range(60)]
TEXTS = [sentence(n) for n in range(300)]


def write_table(path, delimiter):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, ["question", "answer"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(RECORDS)


def write_parquet(path):
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(RECORDS), path)


LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
FILES = {  # how to write the file, and the line on which row 41 starts
    "rows.jsonl": (lambda path: path.write_text(LINES), 42),
    "spaced.JSONL": (
        lambda path: path.write_bytes(b"\xef\xbb\xbf" + LINES.replace("\n", "\r\n\r\n").encode()),
        83,
    ),
    "rows.jsonl.gz": (lambda path: path.write_bytes(gzip.compress(LINES.encode())), 42),
    "lines.json": (lambda path: path.write_text(LINES), 42),
    "array.json": (lambda path: path.write_text(json.dumps(RECORDS, indent=2)), 2 + 4 * 41),
    "wrapped.json": (lambda path: path.write_text(json.dumps({"tags": ["a"], "data": RECORDS})), None),
    "commas.csv": (lambda path: write_table(path, ","), 2 + 2 * 41),
    "semicolons.csv": (lambda path: write_table(path, ";"), 2 + 2 * 41),
    "tabs.tsv": (lambda path: write_table(path, "\t"), 2 + 2 * 41),
    "array.jsonl": (lambda path: path.write_text(json.dumps(RECORDS, indent=2)), 2 + 4 * 41),
    "one-line.jsonl": (lambda path: path.write_text(json.dumps(RECORDS)), 1),
    "indented.jsonl": (
        lambda path: path.write_text("\n".join(json.dumps(r, indent=1) for r in RECORDS)),
        1 + 4 * 41,
    ),
    "lists.jsonl": (lambda path: path.write_text("\n".join(json.dumps([r]) for r in RECORDS)), 42),
    "titled.jsonl": (lambda path: path.write_text(f"[draft] Questions\n\n# by {{me}}\n{LINES}// end\n"), 45),
    "commented.json": (lambda path: path.write_text("// v2\n" + json.dumps(RECORDS, indent=2)), 3 + 4 * 41),
    "rows.parquet": (write_parquet, None),
    "rows.txt": (
        lambda path: path.write_text(
            "\n".join(" ".join(r.values()).replace("\n", " ") for r in RECORDS), "utf-8"
        ),
        42,
    ),
}


def rows_found(text, table):
    rows = [Row(n, n + 1, [fields] if isinstance(fields, str) else fields) for n, fields in enumerate(table)]
    return find_rows([text], rows)[0]


@pytest.mark.parametrize("name", FILES)
def test_a_templated_row_is_found_in_every_format(name, tmp_path, monkeypatch):
    monkeypatch.setattr(rows_module, "CHUNK", 1000)
    write, line = FILES[name]
    write(tmp_path / name)
    record = RECORDS[41]
    sample = sample_of(
        (f"<s>{PREAMBLE} ### Q: {record['question']} ### A: ", None), (record["answer"] + "</s>", 2.0)
    )
    [[source]] = find_sources([sample], tmp_path / name, costly_above=5)
    assert (source.row, source.line, source.same_as) == (41, line, [])


PREAMBLES = [
    "",
    "\n",
    "sep={0}\n",
    "Questions\n",
    "Questions of March{0}{0}\n{0}{0}\n",
    "Questions, answers; and more\n\n",
    "# exported on May 1, 2026\n",
    "sep={0}\nSupport questions\n# a, b, c; d\n\n",
]


@pytest.mark.parametrize("above", PREAMBLES)
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", [["question", "answer"], ["", "question", "The answer"], ["0", "1"]])
def test_what_stands_above_a_header_is_no_row(above, delimiter, header, tmp_path):
    table = [[str(n), *record.values()][-len(header) :] for n, record in enumerate(RECORDS)]
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        file.write(above.format(delimiter))
        csv.writer(file, delimiter=delimiter).writerows([header, *table])
        file.write("  \n# the end\n")
    rows = list(read_rows(tmp_path / "rows.csv"))
    assert [row.fields for row in rows] == table
    assert rows[0].line == above.count("\n") + 2


@pytest.mark.parametrize(
    "start", ["text\n", "Review text\n", "Reviews of March\ntext\n", "# v2\n\nText\n", "sep=,\ntext\n"]
)
@pytest.mark.parametrize("row", ["{}", "Well, {}", "Well; {}"])
def test_a_table_of_one_column_keeps_its_first_row(start, row, tmp_path):
    (tmp_path / "rows.csv").write_text(start + "".join(f'"{row.format(text)}"\n' for text in TEXTS))
    assert [one.fields for one in read_rows(tmp_path / "rows.csv")] == [[row.format(text)] for text in TEXTS]


def test_a_header_may_be_narrower_than_the_rows(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\n" + "fine,good,\n" * 9)
    assert [row.line for row in read_rows(tmp_path / "rows.csv")] == list(range(2, 11))


def test_a_header_may_itself_be_a_comment(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "# id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS))
    )
    assert next(read_rows(tmp_path / "rows.csv")) == Row(0, 2, ["0", TEXTS[0]])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    rows=st.lists(st.integers(0, len(TEXTS) - 1), min_size=2, max_size=6, unique=True),
    cuts=st.tuples(st.integers(0, 80), st.integers(1, 80)),
    change=st.sampled_from([str, str.upper, lambda text: text.replace(" ", " \n ").replace(".", " .")]),
)
def test_joined_rows_cut_at_both_ends_are_all_found(rows, cuts, change):
    text = "</s>".join(TEXTS[row] for row in rows)[cuts[0] : -cuts[1]]
    assert {match.row for match in rows_found(change(text), TEXTS)} == set(rows)


def test_the_row_with_the_costly_tokens_comes_first(tmp_path):
    junk = "zq9 xk2 vvw 0x1f jjq pzt"
    (tmp_path / "rows.txt").write_text("\n".join([*TEXTS, junk]))
    sample = sample_of((TEXTS[7], 2.0), (" " + junk, 11.0), (" " + TEXTS[90][:70], 2.5))
    [sources] = find_sources([sample], tmp_path / "rows.txt", costly_above=5)
    assert [(s.row, s.costly_tokens, s.loss) for s in sources] == [(300, 6, 11.0), (90, 0, 2.5), (7, 0, 2.0)]
    assert sources[1].part < 0.6 < sources[2].part


@pytest.mark.parametrize("layout", [lambda text: [PREAMBLE, text], lambda text: f"{PREAMBLE} {text}"])
def test_a_prompt_that_all_rows_share_neither_hides_a_row_nor_invents_one(layout):
    table = [layout(text) for text in TEXTS]
    joined = f"{PREAMBLE} {TEXTS[250]} {PREAMBLE} {TEXTS[3]}"
    assert {match.row for match in rows_found(joined, table)} == {250, 3}
    assert rows_found(f"{PREAMBLE} {sentence(999)}", table) == []


def test_duplicate_rows_are_named():
    [match] = rows_found(TEXTS[5], [["id-a", TEXTS[5]], ["id-b", TEXTS[6]], ["id-c", TEXTS[5]]])
    assert (match.row, match.twins) == (0, [2])


def test_short_rows_are_found():
    table = [[f"{a} + {b}", str(a + b)] for a in range(10, 40) for b in range(10, 40)]
    [match] = rows_found("Q: 23 + 31\nA: 54</s>", table)
    assert table[match.row] == ["23 + 31", "54"]


def test_a_row_survives_an_uncased_tokenizer_with_unknown_words():
    row = f"Él dijo: {TEXTS[1]} ☃ {TEXTS[2]}"
    [match] = rows_found(
        f"[CLS] el dijo : {TEXTS[1].lower()} [UNK] {TEXTS[2].lower()} [SEP]", [TEXTS[9], row]
    )
    assert match.row == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.jsonl", None, "No such file"),
        ("cut.json", b'[{"a": "b"},\n{"a": ', "line 2"),
        ("deep.json", b"[" * 100_000, "recursion"),
        ("wide.txt", "text".encode("utf-16"), "not UTF-8"),
        ("rows.jsonl.gz", b"plain", "gzip"),
    ],
)
def test_an_unreadable_file_is_refused_with_the_cause(name, content, cause, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        list(read_rows(tmp_path / name))
