"""What a trl trainer adds to a Trainer: another objective, and rows that it has filtered, shuffled or packed."""

from typing import Any

from trainwreck.recorder.batches.rows import STREAMED, DrawnRows, MatchedRows, Rows, UnknownRows
from trainwreck.recorder.integrations.transformers.trainer import TrainerDriver
from trainwreck.recorder.integrations.trl.source import Source, sources
from trainwreck.recorder.loop.settings import scalars
from trainwreck.recorder.probes.stock import is_a_librarys
from trainwreck.recorder.process.places import defined
from trainwreck.run.measurements.context import Place

_ARGUMENTS = """
    packing packing_strategy max_length max_seq_length completion_only_loss assistant_only_loss padding_free beta
""".split()  # noqa: SIM905
_EXAMPLE_COLUMNS = {"messages", "conversations", "prompt"}
_LIKELIHOOD_TRAINERS = {"SFTTrainer", "_BaseTrainer", "BaseTrainer", "Trainer", "Seq2SeqTrainer"}


def objective_of(trainer: Any, name: str) -> str | None:
    """None for a likelihood of tokens. `name` is that of the nearest of its classes that a library defines."""
    arguments = trainer.args
    if hasattr(trainer, "reward_funcs"):  # it scores what it generates
        return "grpo" if hasattr(arguments, "num_generations") else "online"
    if hasattr(arguments, "desirable_weight"):  # single answers, each good or bad
        return "kto"
    if hasattr(trainer, "teacher_model") and hasattr(arguments, "beta"):
        return "distillation"
    if hasattr(arguments, "precompute_ref_log_probs") and not hasattr(arguments, "prompt_sample_size"):
        return "dpo"  # pairs, against a reference model
    if hasattr(arguments, "center_rewards_coefficient"):
        return "reward"
    if name not in _LIKELIHOOD_TRAINERS:
        return name.removesuffix("Trainer").lower()
    columns = getattr(trainer.train_dataset, "column_names", None) or ()
    return "preference" if any(str(column).startswith("rejected") for column in columns) else None


class TrlDriver(TrainerDriver):
    def __init__(self, *details: Any) -> None:
        super().__init__(*details)
        self.source: Source | None = sources.get(self.trainer)
        self.objective = objective_of(self.trainer, self.name)
        self.one_call_per_batch = self.objective == "dpo"

    def settings(self) -> dict[str, Any]:
        objective = {"objective": self.objective} if self.objective else {}
        return super().settings() | scalars(self.arguments, _ARGUMENTS) | objective

    def places(self, keep_text: bool) -> list[Place]:
        rewards = [(getattr(one, "__name__", ""), one) for one in getattr(self.trainer, "reward_funcs", ())]
        return [place for name, one in rewards if (place := defined(f"reward {name}", one, keep_text))]

    def trains_on_examples(self) -> bool:
        columns = getattr(self.source and self.source.dataset, "column_names", None) or ()
        return not _EXAMPLE_COLUMNS.isdisjoint(columns)

    def rows(self, tokenizer: Any) -> Rows:
        arguments, prepared, source = self.arguments, self.trainer.train_dataset, self.source
        paired = self.objective in ("dpo", "reward")
        # Before trl had strategies, it packed as `wrapped` does.
        strategy = getattr(arguments, "packing_strategy", "wrapped")
        packing = strategy if getattr(arguments, "packing", False) else None
        separator = getattr(tokenizer, "eos_token_id", None) if packing == "wrapped" else None
        if not hasattr(source.dataset if source else prepared, "__len__"):
            return UnknownRows(STREAMED, separator)
        shuffled = getattr(arguments, "shuffle_dataset", False)
        moved = packing or shuffled or (source and len(source.dataset) != len(prepared))
        if not moved or not hasattr(self.trainer, "_prepare_dataset"):
            return DrawnRows(paired)
        if source is None:
            why = "the rows were rearranged before watching began: pass data=your_dataset to trainwreck.watch"
            return UnknownRows(why, separator)
        if source.tokenized is None and not is_a_librarys(type(tokenizer)):
            why = "the rows were tokenized before watching began, by a tokenizer of your own that is not run again"
            return UnknownRows(why, separator)
        chunks = source.token_chunks(tokenizer, getattr(arguments, "dataset_text_field", None) or "text")
        return MatchedRows(chunks, packing, paired)
