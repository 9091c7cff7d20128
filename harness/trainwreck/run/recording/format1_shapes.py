"""The keys that recording format 1 gave each kind of line.

That format has no checksums, and leaves out a key that does not apply. So a line counts as damaged unless the
recorder of that format could have written it. Types are checked after the migration.
"""

import functools
from collections.abc import Callable
from typing import Any

Line = dict[str, Any]

_TRAINER = """warmup_steps first_step max_steps logging_steps? learning_rate? warmup_ratio? lr_scheduler_type? optim?
    weight_decay? adam_epsilon? max_grad_norm? per_device_train_batch_size? gradient_accumulation_steps?
    num_train_epochs? logging_nan_inf_filter? fp16? bf16? gradient_checkpointing? label_smoothing_factor?
    average_tokens_across_devices? packing? packing_strategy? max_length? max_seq_length? completion_only_loss?
    assistant_only_loss? padding_free? beta? trainer? objective?"""
_OBJECTIVE_TRAINERS = ("DPOTrainer", "GRPOTrainer", "RLOOTrainer", "RewardTrainer")

# Each shape lists its keys. `a+b?` are left out together or not at all, and `a~` may be null.
_SETTINGS = (
    "",
    _TRAINER,
    "encoder_decoder sharded trainable adapter attention? vocab_size+output_head~?",
    "first_checksum~",
    "padding_side bos_token_id? eos_token_id? pad_token_id?",
    "optimizer epsilon?",
    "wrappers grad_scaler",
)
_SHAPES = {
    "begin": ["rank world_size job time"],
    "settings": ["values"],
    "vocabulary": ["file~"],
    "blind-spot": ["part why"],
    "end": ["how exception~"],
    "step": [
        "step loss? grad_norm? grad_norm_is_share? learning_rate? checksum? loss_scale+skipped? samples?"
    ],
    "layers": ["step norms largest"],
    "log": ["step values"],
    "labels": [
        """step causal library_model to_decoder has_stop adds_bos generative targets padding_targets compared same
        next later taught_rows lengths stop_targets ends_in_masked_eos masked_eos prompted one_target
        rows+tokens+with_bos+double_bos+unknown_tokens+unmasked_padding?"""
    ],
    "collation": ["step rows tokens own masked fed_labels fed_copies"],
    "data-order": ["step shuffled"],
    "data-shift": ["step began of distance usual streamed"],
    "dropped-rows": ["step given kept max_length rows longest"],
    "formatter": ["step pretokenized", "step pretokenized rows without_format formatted+fed?"],
    "output-rows": ["step frozen module+tokens?"],
    "rank-batch": ["step digest data_parallel"],
    "loader": ["step splits rows~ digest~"],
    "loss-scale": ["step passes applied items mean mean_of_passes misplaced"],
    "loss-form": ["step fault~"],
    "reach": ["step trainable checkpoint? no_grad? detached?"],
    "update": [
        "step of_step rate fed outside foreign frozen cleared sharded",
        """step of_step rate fed outside foreign frozen cleared sharded unchanged peak_rate dtype
        too_coarse+too_coarse_now?""",
    ],
    "schedule": ["step peak_rate~ position~ advance~ passes length+argument?"],
    "preference": [
        """step frac_reward_zero_std? completions/clipped_ratio? reward? rewards/chosen+rewards/rejected?
        pairs+equal_pairs? max_completion_length? num_generations? temperature? disable_dropout? reference_free?"""
    ],
    "gradient-probe": ["step gave_up", "step repeated_at~ tensors recomputed applied"],
    "attention": [
        "step source leak noise exact predicts_next",
        "step source leak noise exact shown_by has_mask",
    ],
    "joined-rows": ["step shown_by examples"],
    "nan-origin": [
        "step pass micro_batch module module_class",
        "step pass micro_batch module module_class operation dtype peak+limit?",
        "step pass micro_batch replayed after?",
        "step pass micro_batch tensor dtype?",
        "step pass tensor replayed",
        "step pass tensor dtype seen_at_once",
    ],
    "load": [
        "step loader lost inert?",
        "step loader lost makes_up_for",
        "step loader lost expected number in_model in_file~",
    ],
    "adapter": [
        """step weights trainable other_trainable trainable_heads to_update~ inference_mode merged fresh_unsaved
        trained_unsaved unmatched_targets unadapted"""
    ],
    "start": ["step optimizer_state~ peak_rate restored_rate~ scheduler_step~ saved_peak_rate~ checkpoint~"],
    "best-checkpoint": ["step metric greater_is_better"],
    "merge": ["step layers storage kept error unloaded_trained"],
    "save": ["step adapter stored compared different empty misnamed stop_ids"],
    "terminator": ["step texts ended stop_ids pretrained id+text+is_eos?"],
    "generate": [
        """step prompts stop_ids replies new_tokens own_stopping default_limit cut right_padded+hold_answer?
        longer_references? overran? terminator?"""
    ],
}
_LINES = {kind: tuple(f"event run {shape}" for shape in shapes) for kind, shapes in _SHAPES.items()}
_MAY_BE_NEGATIVE = {
    "stop_ids",
    "position",
    "advance",
    "scheduler_step",
    "max_steps",
    "max_length",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
}


def _settings_agree(line: Line) -> bool:
    values = line["values"]
    return (
        _fits(values, _SETTINGS)
        and ("objective" in values or values.get("trainer") not in _OBJECTIVE_TRAINERS)
        and ("beta" in values or values.get("trainer") != "DPOTrainer")
        and ("epsilon" in values or values.get("optimizer") not in ("Adam", "AdamW"))
    )


def _origin_agrees(line: Line) -> bool:
    names_a_weight = line["pass"] == "update"
    return "tensor" not in line or names_a_weight == ("dtype" in line)


# Where one field says whether others must be there.
_AGREES: dict[str, Callable[[Line], bool]] = {
    "settings": _settings_agree,
    "nan-origin": _origin_agrees,
    "end": lambda line: line["how"] != "exception" or line["exception"] is not None,
    "formatter": lambda line: line["pretokenized"] == ("rows" in line),
    "output-rows": lambda line: line["frozen"] == ("tokens" in line),
    "attention": lambda line: (line["source"] == "future") == ("predicts_next" in line),
    "load": lambda line: bool(line["lost"]) == ("expected" in line),
    "terminator": lambda line: bool(line["ended"]) == ("id" in line),
    "generate": lambda line: bool(line.get("overran")) == ("terminator" in line),
    "schedule": lambda line: line["advance"] is None or line["position"] is not None,
    "preference": lambda line: ("frac_reward_zero_std" in line) <= ("reward" in line),
}


def could_be_written(line: Line) -> bool:
    kind = line["event"]
    if type(line["run"]) is not int or not _fits(line, _LINES[kind]):
        return False
    # Most lines are steps, whose one count the reader checks itself.
    return kind == "step" or (not _has_negative_count(line) and (kind not in _AGREES or _AGREES[kind](line)))


def _fits(fields: Line, shapes: tuple[str, ...]) -> bool:
    nulls = tuple(key for key, value in fields.items() if value is None) if None in fields.values() else ()
    return _has_any_shape(tuple(fields), nulls, shapes)


@functools.lru_cache(maxsize=1024)
def _has_any_shape(keys: tuple[str, ...], nulls: tuple[str, ...], shapes: tuple[str, ...]) -> bool:
    return any(_has_shape(set(keys), set(nulls), shape) for shape in shapes)


def _has_shape(keys: set[str], nulls: set[str], shape: str) -> bool:
    expected: set[str] = set()
    nullable: set[str] = set()
    for group in shape.split():
        words = group.removesuffix("?").split("+")
        names = {word.removesuffix("~") for word in words}
        nullable |= {word[:-1] for word in words if word.endswith("~")}
        if not group.endswith("?") or names & keys:
            expected |= names
    return keys == expected and nulls <= nullable


def _has_negative_count(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_has_negative_count(item) for key, item in value.items() if key not in _MAY_BE_NEGATIVE)
    if isinstance(value, list):
        return any(map(_has_negative_count, value))
    return isinstance(value, int) and value < 0
