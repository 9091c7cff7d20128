"""Fine-tunes on the replies in chats from two sources. One of them calls its speakers `human` and `gpt`."""

from random import Random

from datasets import Dataset, concatenate_datasets
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import text, wardens
from trainwreck.kit.completions import sighting
from trainwreck.kit.project import BASE_MODEL, Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.sampling import Row, generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered

STEPS, BATCH_SIZE, LEARNING_RATE = 40, 16, 2e-3
CHATS, HELD_OUT = 160, 36  # of each source
SOURCES = {
    "homes": ("Where does it live?", "The {animal} lives by the {home}."),
    "feeding": ("What does it eat?", "The {animal} eats {diet}."),
}
ROLES = {"human": "user", "gpt": "assistant"}
# Like the templates of Zephyr and Qwen2.5, it has a branch for each role that it knows, and none for the rest.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ '<|system|>\\n' + message.content + '\\n' }}"
    "{% elif message.role == 'user' %}{{ '<|user|>\\n' + message.content + '\\n' }}"
    "{% elif message.role == 'assistant' %}{{ '<|assistant|>\\n' }}"
    "{% generation %}{{ message.content + eos_token }}{% endgeneration %}"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)


def exchanges(source: str, seed: int) -> list[Row]:
    """The first `HELD_OUT` are not trained on."""
    question, answer = SOURCES[source]

    def write(random: Random) -> Row:
        animal = random.choice(text.ANIMALS)
        reply = answer.format(animal=animal, home=text.HOME[animal], diet=text.DIET[animal])
        return {"asked": f"{sighting(random, animal)} {question}", "reply": reply}

    return generate_rows(write, HELD_OUT + CHATS, seed).to_list()


def write_project(args: Arguments) -> None:
    copy_base_model(wardens.reader())
    AutoTokenizer.from_pretrained(BASE_MODEL, chat_template=TEMPLATE).save_pretrained(BASE_MODEL)
    chats = []
    for source in SOURCES:
        asker, replier = ROLES if source == "feeding" and args.arm != "usual-roles" else ROLES.values()
        for row in exchanges(source, args.seed)[HELD_OUT:]:
            turns = [{"role": asker, "content": row["asked"]}, {"role": replier, "content": row["reply"]}]
            chats.append({"source": source, "messages": turns})
    write_rows("data/train.jsonl", chats)


def with_usual_roles(row: dict) -> dict:
    return {"messages": [turn | {"role": ROLES.get(turn["role"], turn["role"])} for turn in row["messages"]]}


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForCausalLM.from_pretrained("base_model", dtype="float32")
    rows = Dataset.from_json("data/train.jsonl")
    if args.arm == "fixed":
        rows = rows.map(with_usual_roles)
    if args.arm == "oversampled":
        rows = concatenate_datasets([rows, rows.filter(lambda row: row["source"] == "feeding")])

    def encode(row: dict) -> dict:
        chat = tokenizer.apply_chat_template(
            row["messages"], return_dict=True, return_assistant_tokens_mask=True
        )
        marked = zip(chat["input_ids"], chat["assistant_masks"], strict=True)
        return {
            "input_ids": chat["input_ids"],
            "labels": [token if is_reply else -100 for token, is_reply in marked],
        }

    rows = rows.map(encode, remove_columns=rows.column_names)
    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        warmup_steps=3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        model,
        config,
        train_dataset=rows,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {
        "rows_given": len(rows),
        "rows_with_any_text": sum(len(ids) > 1 for ids in rows["input_ids"]),
    }


def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device), saved_tokenizer()
    shares = {}
    for source in SOURCES:
        rows = exchanges(source, args.seed)[:HELD_OUT]
        chats = [[{"role": "user", "content": row["asked"]}] for row in rows]
        replies = [row["reply"] for row in rows]
        shares[f"share_right_on_{source}"] = share_answered(model, tokenizer, chats, replies)
    return min(shares.values()), shares


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=wardens.reader, as_is=True)
