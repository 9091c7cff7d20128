"""The counts over the whole data set, and the two detectors that read them."""

import random
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import AddedToken, DataCollatorForSeq2Seq, WhisperConfig, WhisperForConditionalGeneration

from recorder import tiny
from trainwreck.detectors.judge import judge
from trainwreck.recorder.records.data import dataset as observer
from trainwreck.run.measurements.dataset import DatasetCounts
from trainwreck.run.model import Ending, LabelledRun
from trainwreck.sandbox.run import Trial
from trainwreck.sandbox.verdict import rows_left_out
from watching import alarms, record, watching

ERROR = "Error: rate limit exceeded. Please try again later."
OURS = {"answers-repeat", "answers-truncated"}
AS_CHECK = {"probes": True, "max_steps": 100}


def rows(answers, limit=None, mask=True):
    tokenizer, made = tiny.tokenizer(), []
    for prompt, answer in zip(tiny.texts(len(answers), seed=7, longest=8), answers, strict=True):
        question, reply = (tokenizer(text)["input_ids"] for text in (f"{prompt}</s>", f"{answer}</s>"))
        labels = [-100] * len(question) + reply if mask else question + reply
        made.append({"input_ids": (question + reply)[:limit], "labels": labels[:limit]})
    return Dataset.from_list(made)


def trained(data, steps, out, **options):
    def train():
        collator = DataCollatorForSeq2Seq(tiny.tokenizer())
        trainer = tiny.trainer(rows=data, max_steps=steps, per_device_train_batch_size=8)
        trainer.data_collator = collator
        trainer.train()

    return record(train, out, **options)


def with_errors(count, share, seed=0):
    chance = random.Random(seed)
    return [
        ERROR if row >= 5 and chance.random() < share else text for row, text in enumerate(tiny.texts(count))
    ]


@pytest.mark.parametrize("mask", [True, False], ids=["prompt masked", "whole chat"])
def test_check_counts_every_row_though_it_trains_on_few(mask, tmp_path):
    answers = with_errors(300, 0.3)
    found = alarms(trained(rows(answers, mask=mask), 3, tmp_path, **AS_CHECK))["answers-repeat"]
    expected = {
        "repeated": answers.count(ERROR),
        "counted": 300,
        "scope": "all",
        "first_row": answers.index(ERROR),
    }
    assert expected.items() <= found.evidence.items() and ERROR in found.message


def test_watch_counts_what_is_fed_once_however_many_epochs_there_are(tmp_path):
    answers = with_errors(48, 0.5)
    found = alarms(trained(rows(answers), 14, tmp_path, probes=None, text=False))["answers-repeat"]
    assert (found.evidence["repeated"], found.evidence["counted"]) == (answers.count(ERROR), 48)
    assert "rate limit" not in found.message


@pytest.mark.parametrize("errors", [range(400, 640), range(240), range(0)], ids=["late", "early", "none"])
def test_watch_samples_a_long_stream_from_its_start_to_its_end(errors, tmp_path, monkeypatch):
    monkeypatch.setattr(observer, "MOST_FED", 200)
    data = rows([ERROR if row in errors else text for row, text in enumerate(tiny.texts(640))])
    run = trained(data.to_iterable_dataset(), 80, tmp_path, probes=None)
    counts = run.events_of(DatasetCounts)[-1]
    assert (counts.one_in, counts.batches) == (4, 80) and 100 < counts.rows <= 200
    assert ("answers-repeat" in alarms(run)) == bool(errors)
    if errors:
        assert counts.commonest.rows / counts.rows == pytest.approx(len(errors) / 640, abs=0.1)
        assert "random sample" in alarms(run)["answers-repeat"].message


def test_cut_answers_are_counted_and_a_large_data_set_is_sampled(tmp_path, monkeypatch):
    answers = tiny.texts(200)
    whole = [len(ids) for ids in rows(answers)["input_ids"]]
    limit = sorted(whole)[110]
    found = alarms(trained(rows(answers, limit), 3, tmp_path / "all", **AS_CHECK))["answers-truncated"]
    assert (found.evidence["cut"], found.setting) == (sum(length > limit for length in whole), "max_length")
    monkeypatch.setattr(observer, "MOST_ROWS", 100)
    found = alarms(trained(rows(answers, limit), 3, tmp_path / "some", **AS_CHECK))["answers-truncated"]
    assert "of the 100 rows in a random sample" in found.message


@pytest.mark.parametrize(
    "answers",
    [
        tiny.texts(120),
        [text if row % 2 else "yes" for row, text in enumerate(tiny.texts(120))],
        [f"The sentiment of this review is {word}." for word in ("good", "bad", "mixed") * 40],
    ],
    ids=["open-ended", "short answers", "fixed sentences"],
)
def test_answers_that_repeat_by_nature_get_no_alarm(answers, tmp_path):
    run = trained(rows(answers), 3, tmp_path, **AS_CHECK)
    assert run.events_of(DatasetCounts)[-1].scope == "all" and not OURS & set(alarms(run))


def test_watch_reads_no_row_of_its_own_and_check_leaves_the_random_order_alone(tmp_path):
    data, reads = list(rows(tiny.texts(64))), []

    class Counting:
        def __len__(self):
            return len(data)

        def __getitem__(self, row):
            reads.append(row)
            return data[row + 0 * random.randrange(9)]

    def train(out, **options):
        reads.clear()
        with watching(out, **options):
            model = tiny.causal()
            tiny.loop(
                model, DataLoader(Counting(), 16, True, collate_fn=DataCollatorForSeq2Seq(tiny.tokenizer()))
            )
        return len(reads), random.random()

    plain = train(None)
    assert train(tmp_path / "watch", probes=None) == plain
    assert train(tmp_path / "check", **AS_CHECK) == (plain[0] + 64, plain[1])


@pytest.mark.parametrize(("seeds", "repeated"), [((0, 1, 2), 0), ((0, 1, 0), 1)])
def test_batches_of_audio_from_no_loader_repeat_only_if_they_are_equal(seeds, repeated, tmp_path):
    def train():
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
        both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
        config = WhisperConfig(
            vocab_size=9, num_mel_bins=4, d_model=8, max_source_positions=8, **both, **special
        )
        model = WhisperForConditionalGeneration(config)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for seed in seeds:
            torch.manual_seed(seed)
            model(input_features=torch.randn(2, 4, 16), labels=torch.randint(1, 9, (2, 5))).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    counts = record(train, tmp_path, probes=False).events_of(DatasetCounts)[-1]
    assert (counts.batches, counts.repeated_batches) == (3, repeated)


def test_a_row_that_is_cut_after_an_added_run_of_spaces_counts_as_cut(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken("    ", normalized=False)])
    made = [tokenizer(f"{text}    ")["input_ids"][-6:] for text in tiny.texts(32)]
    assert all(ids[-1] == len(tokenizer) - 1 for ids in made)

    def train():
        trainer = tiny.trainer(rows=Dataset.from_dict({"input_ids": made, "labels": made}), max_steps=8)
        trainer.model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        trainer.processing_class = trainer.callback_handler.processing_class = tokenizer
        trainer.train()

    counts = record(train, tmp_path).events_of(DatasetCounts)[-1]
    assert counts.cut == counts.rows > 0


def test_a_few_cut_rows_are_no_alarm_while_the_next_may_end_by_themselves(tmp_path):
    run = trained(rows([" ".join(tiny.texts(3, seed)) for seed in range(64)], limit=24), 4, tmp_path)
    running = replace(run, ranks=(replace(run.ranks[0], ending=Ending("running")),))
    said = ["eos-never-trained" in alarms(one) for one in (running.until(1), run.until(1), running)]
    assert said == [False, True, True]


@pytest.mark.parametrize("in_one_call", [True, False])
@pytest.mark.parametrize(("limit", "severity"), [(4, "warning"), (17, "note"), (64, None)])
def test_targets_that_the_tokenizer_cuts_are_counted(limit, severity, in_one_call, tmp_path):
    tokenizer, targets = tiny.tokenizer(), tiny.texts(40)

    def train():
        sources = [["amber"] * len(targets)] if in_one_call else []
        tokenizer(*sources, text_target=targets, max_length=limit, truncation=True)
        tiny.loop()

    cut = sum(len(ids) > limit for ids in tokenizer(targets)["input_ids"])
    found = [one for one in judge(record(train, tmp_path)).findings if one.detector in OURS]
    assert [one.severity for one in found] == [severity] * bool(cut)
    assert all(f"cuts off {cut} of 40 targets" in one.message for one in found)


@pytest.mark.parametrize("at_a_time", [1, 7, 1000])
def test_the_last_of_two_joined_data_sets_is_counted_from_a_sample(at_a_time, tmp_path):
    tokenizer, targets = tiny.tokenizer(), ["amber"] * 3000 + ["amber " * 30, "amber"] * 3000

    def train():
        for start in range(0, len(targets), at_a_time):
            tokenizer(text_target=targets[start : start + at_a_time], max_length=8, truncation=True)
        tiny.loop()

    found = alarms(record(train, tmp_path))["answers-truncated"]
    assert "cuts off about" in found.message and found.evidence["rows_read"] < 6000
    assert found.evidence["rows_cut"] == pytest.approx(3000, rel=0.1)


@pytest.mark.parametrize("role", ["assistant", "gpt"])
def test_answers_in_a_role_that_the_template_ignores_are_lost(role, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for turn in messages if turn.role in ('user', 'assistant') %}{{ turn.content }}</s>{% endfor %}"
    )

    def train():
        for row, text in enumerate(tiny.texts(30)):
            answer = {"role": "assistant" if row % 3 else role, "content": text}
            tokenizer.apply_chat_template([{"role": "user", "content": "Say?"}, answer], tokenize=False)
        tiny.loop()

    found = alarms(record(train, tmp_path)).get("answers-truncated")
    assert "in 10 of 30 chats" in found.message if role == "gpt" else found is None


def test_check_says_where_it_counted_only_the_rows_that_were_fed(tmp_path):
    data = rows(tiny.texts(64))
    for name, given in (("whole", data), ("stream", data.to_iterable_dataset())):
        run = trained(given, 3, tmp_path / name, **AS_CHECK)
        said = rows_left_out(Trial([LabelledRun("", run)], 0, False, None, "overlay"))
        assert "checked: 24 sequences that were fed" in said if name == "stream" else said is None


def test_a_chat_that_is_cut_just_after_an_earlier_answer_ended_counts_as_cut(tmp_path):
    made = []
    for text in tiny.texts(32):
        ended, begun = (tiny.tokenizer()(one)["input_ids"] for one in ("amber dune</s>", text))
        ids = [*ended, *begun[:4], begun[4]]
        made.append({"input_ids": ids[-8:], "labels": [*ended, *[-100] * 4, begun[4]][-8:]})
    counts = trained(Dataset.from_list(made), 4, tmp_path).events_of(DatasetCounts)[-1]
    assert counts.cut == counts.rows > 0
