"""`trainwreck show` and `trainwreck.load`, on a real run whose data repeats one answer."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import BertConfig, BertForTokenClassification, DataCollatorForSeq2Seq, Trainer

import trainwreck
from recorder import tiny
from report.commands import run_command
from trainwreck.analysis.tables import database
from trainwreck.report.show.views import VIEWS
from watching import watching

FORMATS = Path(__file__).parents[1] / "formats"
ERROR = " Rate limit \x1b[2J [bold]reached.</s>"
PROMPTS, ANSWERS = tiny.texts(40, seed=1), [f" {text}</s>" for text in tiny.texts(40, seed=2)]
ANSWERS[10:27] = [ERROR] * 17


def train(steps):
    tokenizer = tiny.tokenizer()
    pairs = zip(tokenizer(PROMPTS)["input_ids"], tokenizer(ANSWERS)["input_ids"], strict=True)
    rows = Dataset.from_list([{"input_ids": p + a, "labels": [-100] * len(p) + a} for p, a in pairs])
    arguments = tiny.arguments(max_steps=steps, per_device_train_batch_size=8, neftune_noise_alpha=0.5)
    trainer = Trainer(
        tiny.causal(), arguments, DataCollatorForSeq2Seq(tokenizer), rows, processing_class=tokenizer
    )
    trainer.train()
    trainer.evaluate(rows.select([0, 1]))
    prompt = tokenizer(PROMPTS[3], return_tensors="pt")
    output = trainer.model.generate(
        prompt["input_ids"], attention_mask=prompt["attention_mask"], max_new_tokens=4
    )
    return trainer.state.log_history, tokenizer.decode(output[0, prompt["input_ids"].shape[1] :])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Two jobs. Returns the folder, and the second one's log and reply."""
    out = tmp_path_factory.mktemp("recording")
    for steps in (3, 10):
        with watching(out, probes=None):
            log, reply = train(steps)
    return out, log, reply


def ask(path, sql, *more):
    ended = run_command("show", path, "--sql", sql, "--json", *more)
    assert ended.status == 0, ended.err
    return json.loads(ended.out)


def test_one_screen_shows_the_repeated_answer_and_the_setting(recorded):
    ended = run_command("show", recorded[0])
    assert len(ended.out.encode()) <= 4000 and "\x1b" not in ended.out
    assert "The commonest target is in 17 of 40 rows:  Rate limit" in ended.out
    assert "The training set has 40 rows" in ended.out
    assert "neftune_noise_alpha=0.5" in ended.out and "adam_beta1" not in ended.out
    assert any(f"{prompt}[[" in ended.out for prompt in PROMPTS)
    assert "neftune_noise_alpha=0.5" in run_command("diagnose", recorded[0], "--markdown").out


def test_the_summary_shows_what_the_checkpoint_brought_and_what_was_not_seen(recorded, tmp_path):
    with watching(tmp_path):
        model = tiny.causal()
        model.generation_config.min_length = 56
        model.gradient_checkpointing_enable()
        tiny.trainer(model, max_steps=2).train()
    shown = run_command("show", tmp_path).out
    assert "generation_config.min_length=56" in shown and "generation_config.top_k" not in shown
    assert "model.gradient_checkpointing=True" in shown and "checkpointing=False" not in shown
    assert "no call of generate was recorded" in shown and "pairs --model" in shown
    evaluated = run_command("show", recorded[0]).out
    assert "no call of generate was recorded" not in evaluated
    assert any(f"Its first tokens: {prompt.replace(' ', '| ')[:12]}" in evaluated for prompt in PROMPTS)
    assert "min_length" in run_command("compare", recorded[0], tmp_path).out


def test_the_summary_shows_pixels_and_a_taggers_labels(tmp_path):
    with watching(tmp_path):
        classifier = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
        optimizer = torch.optim.SGD(classifier.parameters(), 0.1)
        torch.nn.functional.cross_entropy(classifier(torch.ones(4, 1, 4, 4)), torch.arange(4) % 2).backward()
        optimizer.step()

        sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        tagger = BertForTokenClassification(BertConfig(**sizes, intermediate_size=8))
        optimizer = torch.optim.SGD(tagger.parameters(), 0.1)
        tagger(input_ids=torch.tensor([[3, 4, 5, 6]]), labels=torch.tensor([[-100, 0, 0, 1]])).loss.backward()
        optimizer.step()
    assert (
        "shape [4, 1, 4, 4], mean 1.00, standard deviation 0" in run_command("show", tmp_path, "--run", 0).out
    )
    shown = run_command("show", tmp_path).out
    assert "Labels in the first batch: 2 of class 0, 1 of class 1" in shown


def test_the_tables_hold_what_the_model_was_given(recorded):
    out, log, reply = recorded
    samples = ask(out, "SELECT * FROM samples")
    trained = [sample for sample in samples if sample["phase"] == "train"]
    assert len(trained) == 80 == ask(out, "SELECT count(*) AS n FROM samples WHERE phase = 'train'")[0]["n"]
    assert all(
        (s["text"], s["target"]) == (PROMPTS[s["row"]] + ANSWERS[s["row"]], ANSWERS[s["row"]])
        for s in trained
    )
    others = [
        (sample["phase"], sample["text"], sample["target"]) for sample in samples if sample not in trained
    ]
    evaluated = [("eval", PROMPTS[row] + ANSWERS[row], ANSWERS[row]) for row in (0, 1)]
    assert others == [*evaluated, ("generate", PROMPTS[3], reply)]
    losses = ask(
        out, "SELECT sum(loss * supervised) / sum(supervised) AS loss FROM samples GROUP BY step LIMIT 9"
    )
    steps = trainwreck.load(out).steps
    assert [row["loss"] for row in losses] == pytest.approx([row["loss"] for row in steps[:9]], rel=1e-4)
    assert steps[-1]["eval_loss"] == log[-1]["eval_loss"]
    (row,) = ask(out, "SELECT data ->> 'rows' AS n FROM events WHERE kind = 'labels' AND step = 1")
    assert row["n"] == 8


@pytest.mark.parametrize("join", ["JOIN samples USING (step)", "JOIN samples ON steps.step = samples.step"])
def test_an_answer_does_not_depend_on_the_columns_that_were_read_before(recorded, join):
    fresh, filled = trainwreck.load(recorded[0]), trainwreck.load(recorded[0])
    assert filled.steps and filled.samples
    for query in (f"SELECT count(*) AS n FROM steps {join}", "SELECT count(DISTINCT text) AS n FROM samples"):
        assert fresh.sql(query) == filled.sql(query) != [{"n": 0}]


def test_each_command_takes_the_latest_job_unless_told_otherwise(recorded):
    out = recorded[0]
    for options, expected in (([], [1]), (["--all"], [0, 1]), (["--run", 0], [0])):
        assert [row["run"] for row in ask(out, "SELECT run FROM runs", *options)] == expected
        assert [
            run["run"] for run in json.loads(run_command("diagnose", out, "--json", *options).out)["runs"]
        ] == expected
    for command in ("show", "diagnose", "inspect"):
        ended = run_command(command, out)
        assert "also holds 1 earlier run" in ended.out + ended.err
        assert "there is no run 2" in run_command(command, out, "--run", 2).err
    assert json.loads(run_command("inspect", out, "--step", 2, "--json").out)["run"] == 1
    assert "This compares 1 with 1" in run_command("compare", out, out).out
    assert "This compares 0 with 0, 1 with 1" in run_command("compare", out, out, "--all").out


@pytest.mark.parametrize(("name", "kept"), [("some/model", True), ("private/folder", False)])
def test_a_model_is_named_only_if_it_is_from_the_hub(name, kept, tmp_path, monkeypatch):
    cached = tmp_path / "models--some--model"
    for file, content in (("refs/main", "abc"), ("snapshots/abc/config.json", "{}")):
        (cached / file).parent.mkdir(parents=True)
        (cached / file).write_text(content)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with watching(tmp_path / "recording"):
        model = tiny.causal()
        model.config.name_or_path = name
        tiny.loop(model)
    assert (name in run_command("show", tmp_path / "recording").out) == kept


def test_without_text_no_table_holds_any(recorded):
    tables = trainwreck.load(recorded[0], text=False)
    everything = repr([tables, *(tables[name] for name in tables.names)])
    assert "Rate limit" not in everything and PROMPTS[3] not in everything
    assert str(tiny.tokenizer()(PROMPTS[3])["input_ids"])[1:-1] not in everything
    assert len(tables.sql("SELECT * FROM samples WHERE loss > 0")) == 80


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM steps",
        "CREATE TABLE more (x)",
        "ATTACH 'made.db' AS made",
        "VACUUM INTO 'made.db'",
        "PRAGMA writable_schema = 1",
        "SELECT 1; DROP TABLE steps",
        "SELECT load_extension('made')",
        "SELECT los FROM steps",
        "SELECT zeroblob(1e9)",
        "",
    ],
)
def test_a_query_that_writes_or_is_faulty_is_refused_with_the_columns(sql, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ended = run_command("show", FORMATS / "recording-2", "--sql", sql)
    assert ended.status == 2 and "steps(run, step, loss," in ended.err
    assert not list(tmp_path.iterdir())


def test_output_and_time_are_bounded(monkeypatch):
    endless = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT {} FROM c"
    ended = run_command("show", FORMATS / "recording-2", "--sql", endless.format("n"))
    assert len(ended.out.splitlines()) == 52 and "the first 50 rows" in ended.err
    monkeypatch.setattr(database, "MAX_SECONDS", 0.2)
    assert (
        "was stopped" in run_command("show", FORMATS / "recording-2", "--sql", endless.format("max(n)")).err
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_nan_in_a_log_is_never_taken_for_a_number_or_a_gap(seed, tmp_path):
    chance = random.Random(seed)
    losses = [chance.uniform(1, 3) for _ in range(30)]
    losses[at := chance.randrange(10, 30)] = math.nan
    history = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    (log := tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    assert ask(log, "SELECT step, loss FROM steps ORDER BY loss DESC LIMIT 1") == [
        {"step": at + 1, "loss": "NaN"}
    ]
    early, late = trainwreck.load(log).sql("SELECT avg(loss) AS mean FROM steps GROUP BY step > 10")
    assert early["mean"] == pytest.approx(sum(losses[:10]) / 10) and math.isnan(late["mean"])
    rounded = ask(log, "SELECT round(abs(avg(loss)), 2) AS mean FROM steps GROUP BY step > 10")
    assert rounded == [{"mean": round(early["mean"], 2)}, {"mean": "NaN"}]
    assert f"not finite from step {at + 1}" in run_command("show", log).out


@pytest.fixture
def logs_with_and_without_nan(tmp_path):
    for name, last in (("nan", math.nan), ("finite", 9.0)):
        history = [{"step": step, "loss": loss} for step, loss in enumerate([3.5, 2.25, 1.0, last], 1)]
        (tmp_path / f"{name}.json").write_text(json.dumps({"log_history": history}))
    return tmp_path / "nan.json", tmp_path / "finite.json"


@pytest.mark.parametrize(
    "formula",
    [
        "loss - lag(loss) OVER (ORDER BY step)",
        "-loss * 2 + step / 3 - step % 2",
        "1 / (loss - 1)",
        "CAST(loss * 10 AS INT)",
        "CAST(step AS NUMERIC) / 2 + CAST(step AS REAL) / 4 + CAST(loss AS NUMERIC)",
        "pow(2, log(loss)) + log(2, loss) + log10(loss)",
        "'{\"a\": 2}' ->> 'a' * loss",
        "step || 0 * loss",
        "avg(loss / 2) OVER (ORDER BY step ROWS 1 PRECEDING)",
        "iif(step > 1, round(loss / 3, 2), printf('%d%%', step + 1))",
        "(SELECT max(other.loss) - 1 FROM steps AS other WHERE other.step <= steps.step)",
    ],
)
def test_arithmetic_keeps_a_nan_and_is_otherwise_sqlites_own(formula, logs_with_and_without_nan):
    query = f"SELECT {formula} FROM steps ORDER BY step LIMIT -1"
    with_nan, finite = (ask(log, query) for log in logs_with_and_without_nan)
    assert with_nan == [*finite[:-1], {formula: "NaN"}]


def test_bound_values_keep_their_places_beside_a_nan(logs_with_and_without_nan):
    query = "SELECT (loss - ?) / ? AS scaled FROM steps WHERE step + ? > 2 ORDER BY step LIMIT ?, ?"
    for log in logs_with_and_without_nan:
        assert trainwreck.load(log).sql(query, [1, 5, 1, 0, 2]) == [{"scaled": 0.25}, {"scaled": 0}]


@pytest.mark.parametrize("view", ["", *VIEWS])
def test_every_view_opens_the_recordings_of_earlier_releases(view, tmp_path, monkeypatch):
    assert run_command("show", FORMATS / "recording-1", *view.split()).status == 0
    shutil.copytree(FORMATS / "recording-2", tmp_path / "_trainwreck")
    monkeypatch.chdir(tmp_path)
    ended = run_command("show", *view.split())
    assert ended.status == 0 and ended.out.strip()


def test_the_skill_installs_and_its_queries_run(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_command("skill", "--install").status == 0
    page = (tmp_path / ".agents/skills/trainwreck/SKILL.md").read_text()
    queries = [part.split('"')[0] for part in page.split('--sql "')[1:]]
    assert queries and all(ask(recorded[0], query) for query in queries)


def test_each_kind_of_record_has_a_table(tmp_path):
    def script():
        rows = tiny.tokenized(tiny.texts(40)).filter(lambda _, index: index % 4, with_indices=True)
        trainer = tiny.trainer(rows=rows, max_steps=3, per_device_eval_batch_size=1)
        trainer.train()
        held_out.append(trainer.evaluate(tiny.tokenized(tiny.texts(1, seed=9)))["eval_loss"])

    held_out = []
    with watching(tmp_path):
        script()
    tables = trainwreck.load(tmp_path)
    assert tables.sql("SELECT rows_in, rows_out FROM stages WHERE stage = 'filter'") == [
        {"rows_in": 40, "rows_out": 30}
    ]
    assert "turned 40 rows into 30" in str(tables)
    order = [one["call"] for one in tables.sql("SELECT call FROM calls WHERE step = 2")]
    assert order.index("backward") < order.index("clip_grad_norm_") < order.index("step")
    (evaluated,) = tables.sql("SELECT row, loss FROM samples WHERE phase = 'eval'")
    assert evaluated == {"row": 0, "loss": pytest.approx(held_out[0], rel=1e-4)}
    assert tables.sql("SELECT moved FROM probes WHERE probe = 'attention'")[0]["moved"] == 0
    assert tables.sql("SELECT 1 FROM graph WHERE operation LIKE 'NllLoss%'")
    assert {one["phase"] for one in tables.batches} == {"train", "eval"}
    assert {one["phase"] for one in tables.tensors} == {"start", "step", "eval"}


def test_a_name_that_is_no_unicode_and_a_constant_curve_are_shown(tmp_path):
    history = [{"step": step, "loss": 3 / step, "learning_rate": 0.01, "\ud800": 1} for step in range(1, 21)]
    (log := tmp_path / "state.json").write_text(json.dumps({"log_history": history}))
    assert {"name": r"\ud800"} in ask(log, "SELECT DISTINCT name FROM metrics")
    assert "learning_rate: 0.0100 throughout" in run_command("show", log).out


@pytest.mark.parametrize(("given", "is_default"), [({}, 1), ({"pad_to_multiple_of": 8}, 0)])
def test_a_default_that_the_library_resolves_is_still_told_from_a_choice(given, is_default, tmp_path):
    with watching(tmp_path, probes=False):
        tiny.sft(max_steps=1, **given).train()
    assert ask(tmp_path, "SELECT is_default FROM settings WHERE name = 'pad_to_multiple_of'") == [
        {"is_default": is_default}
    ]


@pytest.mark.parametrize("through_accelerate", [True, False], ids=["read ahead", "tokenized in the loop"])
def test_each_sample_of_an_evaluation_has_its_own_row(through_accelerate, tmp_path):
    texts, tokenizer = tiny.texts(20, seed=4), tiny.tokenizer()
    with watching(tmp_path):
        trainer = tiny.trainer(max_steps=3, per_device_eval_batch_size=4)
        trainer.train()
        if through_accelerate:
            trainer.evaluate(tiny.tokenized(texts))
        else:
            for batch in torch.utils.data.DataLoader(texts, 4):
                with torch.no_grad():
                    trainer.model.eval()(**tokenizer(batch, padding=True, return_tensors="pt"))
    rows = ask(tmp_path, "SELECT row, text FROM samples WHERE phase = 'eval'")
    found = [(one["row"], one["text"].removeprefix("<s>").removesuffix("</s>").strip()) for one in rows]
    assert found == list(enumerate(texts))


@pytest.mark.parametrize("in_turn", [False, True], ids=["for good", "in turn"])
def test_layers_that_are_unfrozen_later_count_from_that_step(in_turn, tmp_path):
    class Unfreezing(Trainer):
        def training_step(self, model, *args, **kwargs):
            step = self.state.global_step + 1
            for number, layer in enumerate(model.model.layers):
                layer.requires_grad_(step >= 6 and (not in_turn or step % 2 == number))
            return super().training_step(model, *args, **kwargs)

    with watching(tmp_path):
        trainer = tiny.trainer(kind=Unfreezing, max_steps=10, max_grad_norm=0.1)
        trainer.create_optimizer()
        trainer.model.model.layers.requires_grad_(False)
        trainer.train()
    logged = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    assert [row["grad_norm"] for row in ask(tmp_path, "SELECT grad_norm FROM steps")] == pytest.approx(
        logged, 1e-5
    )
    assert ask(
        tmp_path, "SELECT min(step) AS first FROM layers WHERE layer LIKE '%.0' AND grad_norm > 0"
    ) == [{"first": 6}]
    summary = run_command("show", tmp_path).out
    assert f"Trainable: {trainer.model.num_parameters():,} in float32" in summary
    assert trainwreck.diagnose(tmp_path).verdict == "clean"
