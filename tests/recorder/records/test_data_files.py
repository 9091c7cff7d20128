"""Which files the script read, and the line of a repeated answer in them."""

import csv
import gzip
import json
import os
import random
import threading
from pathlib import Path

import pandas
import pytest
from datasets import Dataset, load_dataset, load_from_disk
from transformers import AutoConfig

import trainwreck
from recorder import tiny
from report.commands import run_command
from trainwreck.analysis.settings import settings_of
from trainwreck.recorder.records.data.files import DataFiles
from watching import alarms, record

ERROR = 'Fehler: "Kontingent überschritten", try again in a minute.'
FIRST = 20  # the row from which every answer is that one
ROWS = [
    {"prompt": prompt, "completion": ERROR if row >= FIRST else answer}
    for row, (prompt, answer) in enumerate(zip(tiny.texts(40, seed=1), tiny.texts(40, seed=2), strict=True))
]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    Path("data/train.jsonl.gz").write_bytes(gzip.compress(Path("data/train.jsonl").read_bytes()))
    with Path("data/train.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([ROWS[0].keys(), *(row.values() for row in ROWS)])


def by_hand():
    with open("data/train.jsonl") as file:  # noqa: PTH123
        return Dataset.from_list([json.loads(line) for line in file])


def with_pandas():
    return Dataset.from_pandas(pandas.read_csv("data/train.csv"))


def with_datasets():
    return load_dataset("json", data_files="data/train.jsonl.gz", cache_dir="cache", split="train")


def trained(load, out="out", steps=5, **options):
    def train():
        AutoConfig.from_pretrained("model")
        Path("results.json").write_text("{}")
        tiny.sft(rows=load().shuffle(seed=0), max_steps=steps, per_device_train_batch_size=8).train()

    tiny.causal().config.save_pretrained("model")
    return record(train, Path(out), **{"probes": None} | options)


@pytest.mark.parametrize(
    ("load", "file", "line"),
    [(by_hand, "train.jsonl", 21), (with_pandas, "train.csv", 22), (with_datasets, "train.jsonl.gz", 21)],
)
def test_a_repeated_answer_is_found_in_the_file_however_that_was_read(load, file, line):
    load()  # so that datasets has it in its cache, and opens nothing
    run = trained(load)
    assert f"Its words first appear on line {line} of data/{file}." in alarms(run)["answers-repeat"].message
    settings = settings_of(run)
    assert (settings["data.files"], settings["data.bytes"]) == (
        f"data/{file}",
        Path("data", file).stat().st_size,
    )
    assert f"data/{file}" in run_command("show", "out").out
    for command in (("show", "out", "settings"), ("diagnose", "out", "--markdown")):
        assert file not in run_command(*command, "--no-text").out


def test_inspect_searches_the_scripts_own_file_while_that_is_unchanged():
    trained(by_hand, steps=1)
    found = json.loads(run_command("inspect", "out", "--json").out)
    assert found["data_file"] == "data/train.jsonl"
    for sample in found["samples"]:
        assert sample["text"].startswith(ROWS[sample["sources"][0]["line"] - 1]["prompt"])
    Path("data/train.jsonl").write_text(json.dumps(ROWS[0]))
    assert json.loads(run_command("inspect", "out", "--json").out)["data_file"] is None


def test_no_name_is_recorded_without_text_and_no_folder_outside_the_project(tmp_path_factory):
    trained(by_hand, "bare", steps=1, text=False)
    outside = tmp_path_factory.mktemp("private-folder")
    by_hand().save_to_disk(outside)
    trained(lambda: load_from_disk(outside), steps=1)
    (files,) = trainwreck.load("out").sql("SELECT value FROM settings WHERE name = 'data.files'")
    assert files == {"value": "data-00000-of-00001.arrow"}
    for folder, word in (("bare", b"train.jsonl"), ("out", b"private-folder")):
        assert word not in b"".join(path.read_bytes() for path in Path(folder).glob("*.jsonl"))


def test_a_data_set_from_the_hubs_cache_is_named_but_not_without_text(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    with_datasets()
    (built,) = Path("cache/json").glob("*/*/*/")
    Path("cache/someone___json/default/0.0.0").mkdir(parents=True)
    built.rename(f"cache/someone___json/default/0.0.0/{'0' * 40}")
    for out, text in (("out", True), ("bare", False)):
        trained(lambda: load_dataset("someone/json", cache_dir="cache", split="train"), out, 1, text=text)
    assert "From the Hub: someone/json" in run_command("show", "out").out
    assert "someone" not in run_command("show", "out", "settings", "--no-text").out
    assert b"someone" not in b"".join(path.read_bytes() for path in Path("bare").glob("*.jsonl"))


def test_a_pipe_is_left_to_the_script():
    os.mkfifo("data/pipe.jsonl")
    content = Path("data/train.jsonl").read_bytes()
    threading.Thread(target=Path("data/pipe.jsonl").write_bytes, args=(content,), daemon=True).start()
    run = trained(
        lambda: Dataset.from_list(list(map(json.loads, Path("data/pipe.jsonl").read_text().splitlines())))
    )
    assert "data.files" not in settings_of(run)
    assert "The first of them is row" in alarms(run)["answers-repeat"].message


@pytest.mark.parametrize("seed", range(20))
def test_the_line_is_found_however_the_text_is_escaped(seed):
    chance = random.Random(seed)
    pieces = ["quota", "überschritten", "请求过于频繁", "повторите", "429", "naïve_2"]
    gaps = [" ", ", ", ': "', '" ', "\t", " \\ ", " / ", " — ", " 🙂 "]
    text = "".join(chance.choice(pieces) + chance.choice(gaps) for _ in range(chance.randint(6, 40)))
    first = chance.randrange(30)
    answers = [text if row in (first, 30) else other for row, other in enumerate(tiny.texts(31, seed))]
    lines = (json.dumps({"answer": one}, ensure_ascii=bool(seed % 2)) for one in answers)
    Path("rows.jsonl").write_bytes(chance.choice(["\n", "\r\n"]).join(lines).encode())
    files = DataFiles()
    files.add(Path("rows.jsonl"))
    assert files.first_of_several_lines(f"assistant\n{text}") == ("rows.jsonl", first + 1)
    assert files.first_of_several_lines(f"None of this stands in the file, {text}") is None
