"""Trains a LoRA adapter on chats and saves it. A second stage loads it and goes on to teach it a new format."""

from peft import PeftModel, get_peft_model

from trainwreck.kit import standins, text
from trainwreck.kit.measure import adapter_weights
from trainwreck.kit.qlora import lora
from trainwreck.kit.script import start, write_outcome
from trainwreck.kit.short_run import BATCH, labelled, load_model, load_tokenizer, trainer_for
from trainwreck.kit.signing import signing
from trainwreck.kit.tokenizer import CHAT_TEMPLATE

FIRST_STEPS, STEPS = 3, 20


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    name = args.model or standins.mistral()
    tokenizer = load_tokenizer(name)
    tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE
    rate = 2e-4 if args.model else 5e-3

    chats = [chat["messages"] for chat in text.chats(FIRST_STEPS * BATCH, args.seed)]
    rows = labelled(tokenizer.apply_chat_template(chats, return_dict=False))
    first = get_peft_model(load_model(name, args.device), lora(alpha=16))
    trainer_for(first, tokenizer, rows, args, learning_rate=rate).train()
    first.save_pretrained(args.out / "adapter")

    model = PeftModel.from_pretrained(
        load_model(name, args.device), args.out / "adapter", is_trainable=args.arm == "fixed"
    )
    if args.arm == "train-mode":
        model.train()
    loaded = adapter_weights(model)
    task = signing(args, tokenizer, STEPS * BATCH)
    trainer = trainer_for(
        model,
        tokenizer,
        task.train,
        args,
        learning_rate=rate,
        # Checkpointing makes the embeddings' output require a gradient, so backward raises no error.
        gradient_checkpointing=True,
    )
    trainer.train()

    figures = {
        "trainable_parameters": model.get_nb_trainable_parameters()[0],
        "largest_change_of_a_weight": (adapter_weights(model) - loaded).abs().max().item(),
        "held_out_loss": task.held_out_loss(model),
    }
    write_outcome(args.out, task.share_signed(model), trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
