"""Fine-tunes a chat model on replies that reason in a <think> block, and then answer."""

from random import Random

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit import completions, text, wardens
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model, write_rows
from trainwreck.kit.sampling import Row, generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, replies, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE = 44, 8, 3e-3
ROWS, HELD_OUT = 352, 48
EVERY_REPLY, EARLIER_REPLIES = "{%- if is_reply %}", "{%- if is_reply and not loop.last %}"
TEMPLATE = """\
{{- bos_token }}
{%- for message in messages %}
    {%- set content = message.content %}
    {%- set is_reply = message.role == 'assistant' %}
    {%- if is_reply %}
        {%- set content = content.split('</think>')[-1].lstrip() %}
    {%- endif %}
    {{- '<|' + message.role + '|>\\n' + content + (eos_token if is_reply else '\\n') }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|assistant|>\\n' }}
{%- endif %}
"""


def write_exchange(random: Random) -> Row:
    animal = random.choice(text.ANIMALS)
    return {
        "question": f"{completions.sighting(random, animal)} {wardens.QUESTION}",
        "reply": f"<think>That is the {animal}.</think>Tell them at the {wardens.WARDEN[animal]}.",
    }


def exchanges(seed: int) -> list[Row]:
    return generate_rows(write_exchange, ROWS + HELD_OUT, seed).to_list()


def write_project(args: Arguments) -> None:
    tokenizer = AutoTokenizer.from_pretrained(wardens.reader())
    model = AutoModelForCausalLM.from_pretrained(wardens.reader())
    tokenizer.add_tokens(["<think>", "</think>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    keeps_last = args.arm == "other-template"
    tokenizer.chat_template = TEMPLATE.replace(EVERY_REPLY, EARLIER_REPLIES) if keeps_last else TEMPLATE
    save_base_model(model, tokenizer)
    rows = (
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["reply"]}],
        }
        for row in exchanges(args.seed)[:ROWS]
    )
    write_rows("data/traces.jsonl", rows)


def move_reasoning(row: dict) -> dict:
    reasoning, answer = row["completion"][0]["content"].removeprefix("<think>").split("</think>")
    return {"completion": [{"role": "assistant", "reasoning_content": reasoning, "content": answer}]}


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForCausalLM.from_pretrained("base_model", dtype="float32")
    dataset = Dataset.from_json("data/traces.jsonl")
    if args.arm == "fixed":
        tokenizer.chat_template = tokenizer.chat_template.replace(EVERY_REPLY, EARLIER_REPLIES)
    if args.arm == "reasoning-field":
        dataset = Dataset.from_list([row | move_reasoning(row) for row in dataset])

    config = SFTConfig(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        warmup_steps=3,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {}


def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device), saved_tokenizer()
    held_out = exchanges(args.seed)[ROWS:]
    written = replies(
        model, tokenizer, [[{"role": "user", "content": row["question"]}] for row in held_out], 36
    )
    print(f"The saved model replies {written[0]!r}")

    def essence(reply: str) -> str:
        """A repair may open the block in the prompt, space it otherwise, or make its tags special tokens."""
        shown = tokenizer.decode(tokenizer.encode(reply), skip_special_tokens=True)
        return "".join(shown.split()).removeprefix("<think>")

    pairs = [(essence(reply), row["reply"]) for reply, row in zip(written, held_out, strict=True)]
    whole = sum(reply == essence(right) for reply, right in pairs)
    answered = sum(reply.endswith(essence(right.split("</think>")[1])) for reply, right in pairs)
    return whole / HELD_OUT, {"share_of_right_final_answers": answered / HELD_OUT}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=wardens.reader, as_is=True)
