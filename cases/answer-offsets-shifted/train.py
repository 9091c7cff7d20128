"""Trains BERT to mark the answer to a question in a report of several lines, from rows in SQuAD's layout."""

from random import Random

import torch
from datasets import Dataset
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, Trainer, TrainingArguments

from trainwreck.kit import text
from trainwreck.kit.fable_bert import save_untrained_bert
from trainwreck.kit.project import Measured, Trained, run_project, write_rows
from trainwreck.kit.sampling import Row, generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE = 70, 16, 3e-3
REPORTS, HELD_OUT = 560, 100


def write_report(random: Random) -> Row:
    animal = f"{random.choice(text.COLOURS)} {random.choice(text.ANIMALS)}"
    things = f"{random.choice(text.NUMBERS)} {random.choice(text.THINGS)}"
    place = random.choice(text.PLACES)
    lines = [f"We saw a {animal}.", f"It carried {things}.", f"That was near the {place}."]
    random.shuffle(lines)
    question, answer = random.choice(
        [("Who was seen?", animal), ("What did it carry?", things), ("Where?", place)]
    )
    return {"question": question, "context": "\r\n".join(["Field report", *lines]), "answer": answer}


def reports(seed: int) -> list[Row]:
    """The first `HELD_OUT` are not trained on."""
    return generate_rows(write_report, HELD_OUT + REPORTS, seed).to_list()


def write_project(args: Arguments) -> None:
    def annotated(row: Row) -> dict:
        # The annotation tool counts each line break as one character, and exports the text as it was given.
        shown = row["context"] if args.arm == "right-offsets" else row["context"].replace("\r\n", "\n")
        answers = {"text": [row["answer"]], "answer_start": [shown.index(row["answer"])]}
        return {"question": row["question"], "context": row["context"], "answers": answers}

    rows = reports(args.seed)
    save_untrained_bert(f"{row['question']} {row['context']}" for row in rows)
    write_rows("data/train.jsonl", map(annotated, rows[HELD_OUT:]))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForQuestionAnswering.from_pretrained("base_model")

    def encode(row: dict) -> dict:
        context, answer = row["context"], row["answers"]["text"][0]
        start = context.index(answer) if args.arm == "fixed" else row["answers"]["answer_start"][0]
        if args.arm == "plus-one":
            start += 1
        if args.arm == "unix-line-ends":
            context = context.replace("\r\n", "\n")
        encoded = tokenizer(row["question"], context, return_offsets_mapping=True)
        offsets = encoded.pop("offset_mapping")
        inside = [i for i, part in enumerate(encoded.sequence_ids()) if part == 1]
        first = max(i for i in inside if offsets[i][0] <= start)
        last = min(i for i in inside if offsets[i][1] >= start + len(answer))
        return {**encoded, "start_positions": first, "end_positions": last}

    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        warmup_steps=5,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    rows = [encode(row) for row in Dataset.from_json("data/train.jsonl")]
    trainer = Trainer(model, config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {}


def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device, AutoModelForQuestionAnswering), saved_tokenizer()
    rows = reports(args.seed)[:HELD_OUT]
    pairs = [(row["question"], row["context"]) for row in rows]
    batch = tokenizer(pairs, padding=True, return_offsets_mapping=True, return_tensors="pt")
    offsets = batch.pop("offset_mapping")
    with torch.no_grad():
        output = model(**batch.to(model.device))
    firsts, lasts = output.start_logits.argmax(dim=1).tolist(), output.end_logits.argmax(dim=1).tolist()
    marked = [
        row["context"][offsets[i, firsts[i], 0] : offsets[i, lasts[i], 1]] for i, row in enumerate(rows)
    ]
    print(f"The saved model marks {marked[0]!r}, where the answer is {rows[0]['answer']!r}")
    return sum(span == row["answer"] for span, row in zip(marked, rows, strict=True)) / HELD_OUT, {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, as_is=True)
