"""What truncation and chat templates leave out, in a `map` that has workers or is read from the cache."""

import datasets
import multiprocess
import pytest
from datasets import Dataset
from transformers import ByT5Tokenizer

from recorder import tiny
from trainwreck.detectors import DETECTORS
from trainwreck.detectors.judge import judge
from trainwreck.run.recording import read_recording
from trainwreck.run.records.data import Data
from watching import on_ranks, record

pytestmark = pytest.mark.filterwarnings("ignore")

CUT, DROPPED = "map-drops-rows", "answers-truncated"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ CONTENT }}</s>{% endfor %}"
KEEPS, DROPS = (TEMPLATE.replace("CONTENT", one) for one in ("m.content", "m.content.split('</think>')[-1]"))


def chat(row):
    return [{"role": "user", "content": row["asked"]}, {"role": "assistant", "content": row["said"]}]


@pytest.fixture
def chats(tmp_path):
    turns = zip(*(tiny.texts(32, seed) for seed in range(3)), strict=True)
    rows = [{"asked": asked, "said": f"<think>{thought}</think>{said}"} for asked, thought, said in turns]
    Dataset.from_list([row | {"messages": chat(row)} for row in rows]).save_to_disk(tmp_path / "chats")
    return datasets.load_from_disk(tmp_path / "chats")


@pytest.fixture
def books(tmp_path):
    rows = {"text": tiny.texts(4, shortest=900, longest=1000)}
    Dataset.from_dict(rows | {"title": [text[:20] for text in rows["text"]]}).save_to_disk(tmp_path / "books")
    return datasets.load_from_disk(tmp_path / "books")


def cuts(row, tokenizer):
    return tokenizer(row["text"], truncation=True, max_length=16)


def cuts_half(row, tokenizer):
    return tokenizer("Read this: " + row["text"], truncation=True, max_length=500)


def cuts_after_a_prefix(row, tokenizer):
    return tokenizer("Read this: " + row["text"], truncation=True, max_length=16)


def takes_the_title(row, tokenizer):
    return tokenizer(row["title"], truncation=True, max_length=16)


def splits(batch, tokenizer):
    pieces = tokenizer(batch["text"], truncation=True, max_length=16, return_overflowing_tokens=True)
    return {"input_ids": pieces["input_ids"]}


def renders(row, tokenizer):
    return {"text": tokenizer.apply_chat_template(row["messages"], tokenize=False)}


def renders_tokens(row, tokenizer):
    return {"input_ids": tokenizer.apply_chat_template(row["messages"], return_dict=True)["input_ids"]}


def renders_prompts(row, tokenizer):
    return {"text": tokenizer.apply_chat_template(row["messages"][:1], tokenize=False)}


def builds_and_renders(row, tokenizer):
    return {"text": tokenizer.apply_chat_template(chat(row), tokenize=False)}


def script(rows, function, template=KEEPS, **options):
    def run():
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = template
        given = rows.remove_columns("messages") if function is builds_and_renders else rows
        made = given.map(function, fn_kwargs={"tokenizer": tokenizer}, **options)
        later = made.map(lambda _: {"size": len(tokenizer)})
        tiny.loop(tiny.causal(), tiny.loader(tiny.texts(8)))
        return made.cache_files, later.cache_files

    return run


def verdict(run, name):
    judged = judge(run, detectors=[one for one in DETECTORS if one.name == name])
    if name in judged.not_checked.keys() - judged.not_applicable:
        assert "cache" in judged.not_checked[name] and "disable_caching" in judged.remedies[name]
        return "not checked"
    return "found" if any(found.detector == name for found in judged.findings) else "nothing"


@pytest.mark.parametrize(
    ("function", "template", "name", "heard", "cached"),
    [
        (cuts, KEEPS, CUT, "found", "found"),
        (cuts_half, KEEPS, CUT, "nothing", "nothing"),
        (takes_the_title, KEEPS, CUT, "nothing", "nothing"),
        (cuts_after_a_prefix, KEEPS, CUT, "found", "not checked"),
        (renders, DROPS, DROPPED, "found", "found"),
        (renders_tokens, DROPS, DROPPED, "found", "found"),
        (renders_tokens, KEEPS, DROPPED, "nothing", "nothing"),
        (renders_prompts, DROPS, DROPPED, "nothing", "not checked"),
        (builds_and_renders, KEEPS, DROPPED, "nothing", "nothing"),
        (builds_and_renders, DROPS, DROPPED, "found", "not checked"),
    ],
    ids=lambda value: {KEEPS: "keeps", DROPS: "drops"}.get(value),
)
def test_a_second_run_finds_the_same_or_says_that_it_cannot(
    function, template, name, heard, cached, chats, books, tmp_path
):
    run = script(books if name == CUT else chats, function, template)
    assert [verdict(record(run, tmp_path / one, probes=False), name) for one in "12"] == [heard, cached]


@pytest.mark.parametrize("own", [None, KEEPS], ids=["base", "instruct"])
@pytest.mark.parametrize("tokenize", [False, True], ids=["text", "tokens"])
@pytest.mark.parametrize("marker", ["[INST]", "###", "</s>"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [("m.content.split('</think>')[-1]", ["found", "not checked"]), ("m.content", ["nothing", "nothing"])],
    ids=["drops", "keeps"],
)
def test_a_template_that_is_given_as_an_argument_is_not_passed_unseen(
    content, expected, marker, tokenize, own, chats, tmp_path
):
    template = f"{{% for m in messages %}}{{{{ {content} }}}} {marker} {{% endfor %}}"

    def renders_with_it(row, tokenizer):
        text = tokenizer.apply_chat_template(chat(row), chat_template=template, tokenize=False)
        return tokenizer(text) if tokenize else {"text": text}

    run = script(chats.remove_columns("messages"), renders_with_it, own)
    assert [verdict(record(run, tmp_path / one, probes=False), DROPPED) for one in "12"] == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [("m.content.split('</think>')[-1]", ["found", "not checked"]), ("m.content", ["nothing", "nothing"])],
    ids=["drops", "keeps"],
)
def test_a_template_that_only_joins_the_turns_is_not_passed_unseen(content, expected, chats, tmp_path):
    run = script(chats, builds_and_renders, f"{{% for m in messages %}}{{{{ {content} }}}} {{% endfor %}}")
    assert [verdict(record(run, tmp_path / one, probes=False), DROPPED) for one in "12"] == expected


def test_a_text_that_is_split_into_rows_is_not_taken_for_a_cut_one(books, tmp_path):
    run = script(books.select([0]), splits, batched=True, remove_columns=books.column_names)
    run()
    assert verdict(record(run, tmp_path / "out", probes=False), CUT) == "nothing"


@pytest.mark.parametrize("template", [None, DROPS], ids=["base", "instruct"])
@pytest.mark.parametrize(
    "function",
    [cuts_half, lambda row, tokenizer: {"prompt": f"Title: {row['title']}"}],
    ids=["summary", "prompt"],
)
def test_a_map_that_makes_no_chats_leaves_no_doubt_about_the_template(function, template, books, tmp_path):
    run = script(books, function, template)
    run()
    assert verdict(record(run, tmp_path / "out", probes=False), DROPPED) == "nothing"


@pytest.mark.parametrize(
    ("slow", "paired", "workers"), [(False, True, None), (True, False, 2), (True, True, None)]
)
@pytest.mark.parametrize(("limit", "expected"), [(16, "found"), (1000, "nothing")])
def test_slow_tokenizers_and_pairs_are_counted(slow, paired, workers, limit, expected, books, tmp_path):
    tokenizer = ByT5Tokenizer(extra_ids=0) if slow else tiny.tokenizer()
    columns = ["title", "text"] if paired else ["text"]

    def encode(batch, **options):
        return tokenizer(*(batch[name] for name in columns), **options)

    def train():
        options = {"truncation": True, "max_length": limit}
        books.map(encode, batched=True, num_proc=workers, fn_kwargs=options)
        tiny.loop(tiny.causal(), tiny.loader(tiny.texts(8)))

    run = record(train, tmp_path / "out", probes=False)
    counts = next(one.details for one in run.events_of(Data) if one.name == "tokenizer")
    whole = encode(books[:], add_special_tokens=False)["input_ids"]
    assert counts["tokens_kept"] + counts["tokens_cut"] == sum(map(len, whole))
    assert verdict(run, CUT) == expected


def test_a_rendered_chat_that_is_cut_is_explained(chats, tmp_path):
    rendered = chats.map(lambda row: {"text": f"{row['asked'][:12]}</s>{row['said']} {row['said']}</s>"})
    run = script(rendered, cuts)
    run()
    stages = record(run, tmp_path / "out", probes=False).events_of(Data)
    assert {one.details["share_explained"] for one in stages if one.name == "map"} == {1}


def test_a_map_of_numbers_has_no_text_to_lose(tmp_path):
    Dataset.from_dict({"x": [0.5, 1.5]}).save_to_disk(tmp_path / "numbers")
    run = script(datasets.load_from_disk(tmp_path / "numbers"), lambda row, tokenizer: {"x": 2 * row["x"]})
    run()
    assert verdict(record(run, tmp_path / "out", probes=False), CUT) == "nothing"


def test_the_remedy_works(chats, tmp_path):
    run = script(chats, builds_and_renders, DROPS)
    run()
    datasets.disable_caching()
    try:
        assert verdict(record(run, tmp_path / "out", probes=False), DROPPED) == "found"
    finally:
        datasets.enable_caching()


def test_the_cache_is_used_as_it_is_and_the_function_is_not_run(chats, tmp_path):
    def counted(row, tokenizer):
        with (tmp_path / "calls").open("a") as file:
            file.write(".")
        return renders_tokens(row, tokenizer)

    run, watched = script(chats, counted, DROPS), []
    unwatched, files = run(), sorted((tmp_path / "chats").iterdir())
    record(lambda: watched.append(run()), tmp_path / "out", probes=False)
    assert watched == [unwatched] and sorted((tmp_path / "chats").iterdir()) == files
    assert len((tmp_path / "calls").read_text()) == len(chats)


@pytest.mark.parametrize(("function", "name"), [(cuts_after_a_prefix, CUT), (builds_and_renders, DROPPED)])
def test_forked_workers_count_what_one_process_does(function, name, chats, books, tmp_path):
    def counts(workers):
        options = {"num_proc": workers, "load_from_cache_file": False}
        made = script(books if name == CUT else chats, function, DROPS, **options)
        run = record(made, tmp_path / str(workers), probes=False)
        assert verdict(run, name) == "found"
        return [one for one in run.events_of(Data) if one.name != "map"]

    assert counts(2) == counts(None)


def test_workers_that_inherit_nothing_are_not_passed(books, tmp_path, monkeypatch):
    """As spawned ones do, which would take seconds to import the libraries."""
    with multiprocess.get_context("fork").Pool(2) as earlier:
        monkeypatch.setattr(multiprocess, "Pool", lambda *_: earlier)
        monkeypatch.setattr(datasets.arrow_dataset, "Pool", lambda *_: earlier, raising=False)
        run = record(script(books, cuts_after_a_prefix, num_proc=2), tmp_path / "out", probes=False)
    assert verdict(run, CUT) == "not checked"


def test_a_map_that_another_rank_ran_first_was_heard(books, tmp_path):
    def train():
        from accelerate import PartialState

        with PartialState(cpu=True).main_process_first():
            script(
                books.remove_columns("title"), lambda row, tokenizer: tokenizer("Of " + row["text"][:20])
            )()

    on_ranks(train, tmp_path / "out", probes=False)
    (run,) = read_recording(tmp_path / "out")
    assert {one.rank for one in run.events_of(Data) if one.details.get("share_explained") == 0} == {1}
    assert verdict(run, CUT) == "nothing"


@pytest.mark.parametrize(
    ("template", "expected"), [(DROPS, "found"), (KEEPS, "nothing")], ids=["drops", "keeps"]
)
def test_sft_trainer_from_the_cache(template, expected, chats, tmp_path):
    from trl import SFTConfig, SFTTrainer

    def built():
        tokenizer, config = tiny.tokenizer(), tiny.arguments(SFTConfig, max_steps=2)
        tokenizer.chat_template = template
        return SFTTrainer(tiny.causal(), config, train_dataset=chats, processing_class=tokenizer)

    built()
    run = record(lambda: built().train(), tmp_path / "out", probes=False)
    assert all("share_explained" in one.details for one in run.events_of(Data) if one.name == "map")
    assert (verdict(run, DROPPED), verdict(run, CUT)) == (expected, "nothing")
