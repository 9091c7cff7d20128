"""Folders, JSON documents, and what is refused."""

import json
import random

import pytest

from run.logs.writers import events, healthy_records, state
from trainwreck.errors import InputError
from trainwreck.run.logs import read_logs
from trainwreck.run.logs.source import MAX_BYTES

RECORDS = healthy_records()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def test_a_folder_gives_its_newest_checkpoint(tmp_path):
    put(tmp_path / "checkpoint-90/trainer_state.json", state(RECORDS[:9]))
    put(tmp_path / "checkpoint-100/trainer_state.json", state(RECORDS[:10]))
    put(tmp_path / "checkpoint-110/trainer_state.json", b"")
    put(tmp_path / "config.json", b'{"vocab_size": 512}')
    (labelled,) = read_logs(tmp_path)
    assert (labelled.run.last_step, labelled.run.settings["vocab_size"]) == (100, 512)


def test_a_test_set_that_is_evaluated_after_training_does_not_replace_the_last_evaluation(tmp_path):
    history = [{"step": step, "loss": 3 - step / 50, "eval_loss": 3 - step / 100} for step in (50, 100)]
    put(tmp_path / "trainer_state.json", state([*history, {"step": 100, "eval_loss": 7.0}]))
    (labelled,) = read_logs(tmp_path)
    assert labelled.run.curve("eval_loss").values.tolist() == [2.5, 2.0]


def test_event_files_carry_a_run_past_its_last_checkpoint(tmp_path):
    put(tmp_path / "checkpoint-80/trainer_state.json", state(RECORDS[:8]))
    put(tmp_path / "runs/b/events.out.tfevents.100.host", events(RECORDS[:6]))
    put(tmp_path / "runs/a/events.out.tfevents.200.host", events(RECORDS[4:]))
    (labelled,) = read_logs(tmp_path)
    assert labelled.run.curve("loss").values == pytest.approx([record["loss"] for record in RECORDS])


def test_an_earlier_attempt_in_the_folder_is_a_run_of_its_own(tmp_path):
    put(tmp_path / "trainer_state.json", state(RECORDS))
    put(
        tmp_path / "runs/a/events.out.tfevents.100.host",
        events([record | {"loss": 9.0} for record in RECORDS]),
    )
    put(tmp_path / "runs/b/events.out.tfevents.200.host", events(RECORDS))
    assert [run.run.curve("loss").at(10) for run in read_logs(tmp_path)] == [9.0, 3.0]


@pytest.mark.parametrize(
    "document",
    [
        RECORDS,
        {"history": {"step": [10, 20], "train_loss": [3.0, 2.1213]}},
        [[1700000000.0, 10, 3.0], [1700000001.0, 20, 2.1213]],
        [{"stream_name": "stdout", "data": f"{record}\n"} for record in RECORDS],
    ],
    ids=["records", "lists", "TensorBoard's export", "Kaggle's log"],
)
def test_other_json_documents(curve, document):
    assert curve(json.dumps(document))[20] == 2.1213


def test_a_notebook_is_read_from_its_outputs_alone(curve):
    quoted = ["{'loss': 0.68, 'epoch': 1.0}\n", "{'loss': nan, 'epoch': 2.0}\n"]
    code = {"cell_type": "code", "source": quoted, "outputs": []}
    notebook = {"cells": [{"cell_type": "markdown", "source": quoted}, code], "nbformat": 4}
    with pytest.raises(InputError, match="no output with a loss"):
        curve(json.dumps(notebook, indent=1))
    code["outputs"].append({"output_type": "stream", "text": [f"{record}\n" for record in RECORDS]})
    assert list(curve(json.dumps(notebook, indent=1)).values()) == [record["loss"] for record in RECORDS]


def test_a_line_that_is_not_quite_json_is_still_read(curve):
    loss = curve(
        '{"step": 1, "loss": 3.0}\n{"step": 2, "loss": 2.5,}\n{"step": 3, "loss": inf}\n{"step": 4, "lo'
    )
    assert loss == {1: 3.0, 2: 2.5, 3: float("inf")}


def test_a_state_from_before_the_first_record_is_an_empty_run(read):
    assert read('{"log_history": [], "max_steps": 10}')[0].run.curves == {}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        ("The loss of 3 ships in 1805.\n" * 50, "not a training log"),
        ('{"hidden_size": 64, "loss": "mse"}', "not a training log"),
        ("year,price\n2020,1.5\n2021,1.6\n2022,1.7\n", "no column that is named as a loss"),
        (random.Random(0).randbytes(5000), "not a training log"),
        (b"PK\x03\x04", "archive"),
        ("[" * 100_000, "nested deeper"),
        ('{"a":' * 150 + "1" + "}" * 150, "nested deeper"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_log_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_a_missing_file_a_huge_file_and_a_bare_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_logs(tmp_path / "absent")
    with pytest.raises(InputError, match="Trainer output folder"):
        read_logs(tmp_path)
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 512 MiB"):
        read_logs(tmp_path / "huge")
