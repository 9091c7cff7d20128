"""Fine-tunes a chat model to answer a note with a tool call, on logs in the format of the OpenAI API."""

import json
import re
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit import tool_use
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.sampling import Row, generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, replies, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE = 40, 8, 1e-3
ROWS, HELD_OUT = 320, 48


def requests(seed: int) -> list[Row]:
    return generate_rows(tool_use.write_request, ROWS + HELD_OUT, seed).to_list()


def write_project(args: Arguments) -> None:
    def logged(request: Row) -> dict[str, Any]:
        arguments = {"place": request["place"]}
        stored = arguments if args.arm == "stored-as-objects" else json.dumps(arguments)
        return tool_use.exchange(request["note"], "notify", stored)

    copy_base_model(tool_use.caller())
    write_rows("data/calls.jsonl", map(logged, requests(args.seed)[:ROWS]))


def parse_arguments(row: dict) -> dict:
    for message in row["completion"]:
        for call in message["tool_calls"]:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return row


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForCausalLM.from_pretrained("base_model", dtype="float32")
    dataset = Dataset.from_json("data/calls.jsonl")
    if args.arm == "fixed":
        dataset = Dataset.from_list([parse_arguments(row) for row in dataset])
    if args.arm == "template-prints-strings":
        tokenizer.chat_template = tokenizer.chat_template.replace(
            "call.function.arguments | tojson",
            "call.function.arguments if call.function.arguments is string else call.function.arguments | tojson",
        )
    if args.arm == "safe-filter":
        tokenizer.chat_template = tokenizer.chat_template.replace("| tojson", "| tojson | safe")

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


def parsed(reply: str) -> Any:
    try:
        return json.loads(re.sub(r"</?tool_call>", "", reply))
    except ValueError:
        return None


def measure(args: Arguments) -> Measured:
    held_out = requests(args.seed)[ROWS:]
    chats = [[{"role": "user", "content": row["note"]}] for row in held_out]
    written = replies(load_saved(args.device), saved_tokenizer(), chats, 32)
    print(f"The saved model replies {written[0]!r}")
    calls = [parsed(reply) for reply in written]
    right = [{"name": "notify", "arguments": {"place": row["place"]}} for row in held_out]
    usable = sum(call == wanted for call, wanted in zip(calls, right, strict=True))
    return usable / HELD_OUT, {"share_of_replies_that_are_json": sum(map(bool, calls)) / HELD_OUT}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=tool_use.caller, as_is=True)
