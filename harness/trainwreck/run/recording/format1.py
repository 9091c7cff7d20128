"""Rewrites the lines of recording format 1 as those of today's format.

That format has no checksums, and leaves out a key that does not apply. So a line counts as damaged unless the
recorder of that format could have written it. Types are checked after the migration.
"""

import functools
from dataclasses import MISSING, fields
from typing import Any

from trainwreck.run.recording.validation import KINDS

Line = dict[str, Any]

_TRAINER = """warmup_steps first_step max_steps logging_steps? learning_rate? warmup_ratio? lr_scheduler_type? optim?
    weight_decay? adam_epsilon? max_grad_norm? per_device_train_batch_size? gradient_accumulation_steps?
    num_train_epochs? logging_nan_inf_filter? fp16? bf16? gradient_checkpointing? label_smoothing_factor?
    average_tokens_across_devices? packing? packing_strategy? max_length? max_seq_length? completion_only_loss?
    assistant_only_loss? padding_free? beta? trainer? objective?"""
_UPDATE = "step of_step rate fed outside foreign frozen cleared sharded"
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
# `*` is the step and the keys that the kind still requires. A kind that is not listed had just those.
_SHAPES = {
    "step": ["* loss? grad_norm? grad_norm_is_share? learning_rate? checksum? loss_scale+skipped? samples?"],
    "labels": [
        """step causal library_model to_decoder has_stop adds_bos generative targets padding_targets compared same
        next later taught_rows lengths stop_targets ends_in_masked_eos masked_eos prompted one_target
        rows+tokens+with_bos+double_bos+unknown_tokens+unmasked_padding?"""
    ],
    "formatter": ["step pretokenized", "* formatted+fed?"],
    "output-rows": ["step frozen module+tokens?"],
    "loss-form": ["step fault~"],
    "reach": ["* checkpoint? no_grad? detached?"],
    "update": [_UPDATE, f"{_UPDATE} unchanged peak_rate dtype too_coarse+too_coarse_now?"],
    "schedule": ["* length+argument?"],
    "preference": [
        """step frac_reward_zero_std? completions/clipped_ratio? reward? rewards/chosen+rewards/rejected?
        pairs+equal_pairs? max_completion_length? num_generations? temperature? disable_dropout? reference_free?"""
    ],
    "gradient-probe": ["step gave_up", "step repeated_at~ tensors recomputed applied"],
    "attention": ["* predicts_next", "* shown_by has_mask"],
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
    "terminator": ["step texts ended stop_ids pretrained id+text+is_eos?"],
    "generate": ["* right_padded+hold_answer? longer_references? overran? terminator?"],
}
# A field, and a key that is there just where that field is true.
_COME_WITH = {
    "formatter": ("pretokenized", "rows"),
    "output-rows": ("frozen", "tokens"),
    "load": ("lost", "expected"),
    "terminator": ("ended", "id"),
    "generate": ("overran", "terminator"),
}
_TOKEN_IDS = {"stop_ids", "pad_token_id", "bos_token_id", "eos_token_id"}
_MAY_BE_NEGATIVE = {"position", "advance", "scheduler_step", "max_steps", "max_length", *_TOKEN_IDS}

_RENAMED = {
    "gradient-probe": {"recomputed": "computed"},
    "nan-origin": {"pass": "stage"},
    "preference": {
        "frac_reward_zero_std": "equal_groups",
        "completions/clipped_ratio": "cut_completions",
        "rewards/chosen": "chosen_reward",
        "rewards/rejected": "rejected_reward",
    },
}
# Format 1 held a verdict on the loss. These are the operations that each one stood for.
_CRITERIA = {
    None: [],
    "softmax-twice": [["NllLoss", "LogSoftmaxBackward", "SoftmaxBackward"]],
    "sigmoid-twice": [["BinaryCrossEntropyWithLogits", "SigmoidBackward"]],
    "nll-of-probabilities": [["NllLoss", "SoftmaxBackward"]],
    "nll-of-logits": [["NllLoss", "AddmmBackward"]],
}
_FLAGS = ("skipped", "grad_norm_is_share")  # were 0 or 1
_INPUT_COUNTS = ("rows", "tokens", "with_bos", "double_bos", "unknown_tokens", "unmasked_padding")


def migrate(line: Line) -> Line:
    """Raises ValueError for a damaged line."""
    kind = line["event"]
    # Most lines are steps, whose one count the reader checks itself.
    is_consistent = kind == "step" or (_agrees(line) and not _has_negative_count(line))
    if type(line["run"]) is not int or not _fits(line, _shapes_of(kind)) or not is_consistent:
        raise ValueError("format 1 has no line of this shape")
    if names := _RENAMED.get(kind):
        line = {names.get(key, key): value for key, value in line.items()}
    line |= _added(line)
    return line


def _added(line: Line) -> Line:
    """The fields that format 1 lacked, or held in another way."""
    match line["event"]:
        case "step":
            return {flag: bool((0, 1).index(line[flag])) for flag in _FLAGS if flag in line}
        case "blind-spot":
            return {"failed": line["why"].startswith("the recorder failed")}
        case "formatter" if not line["pretokenized"]:
            return {"rows": 0, "without_format": 0}
        case "labels" if "rows" not in line:
            return dict.fromkeys(_INPUT_COUNTS, 0)
        case "load":  # it counted only the weights that it held to be lost, and knew no other count
            counts = dict.fromkeys(("missing", "unexpected", "misnamed"), line["lost"])
            counts |= dict.fromkeys(("tensors", "offered"), line.get("expected"))
            return counts | {"model": line.get("number", line.get("makes_up_for"))}
        case "loss-form":
            return {"criteria": _CRITERIA[line["fault"]]}
        case "output-rows":
            tokens = [{"name": None, **row} for row in line.get("tokens", ())]
            return {"module": line.get("module"), "tokens": tokens}
        case "terminator":
            token = {"id": line["id"], "text": line["text"]} if "id" in line else None
            return {"token": token, "is_eos": line.get("is_eos", False)}
        case "update":  # it left `outside` empty where those weights were updated in another way
            movement = {"too_coarse": None, "too_coarse_now": None, **line} if "unchanged" in line else None
            return {"movement": movement, "outside_moved": False, "copied_values": 0}
    return {}


def _agrees(line: Line) -> bool:
    """Where one field says whether others must be there."""
    match line["event"]:
        case "settings":
            return _settings_agree(line["values"])
        case "nan-origin":
            return "tensor" not in line or (line["pass"] == "update") == ("dtype" in line)
        case "end":
            return line["how"] != "exception" or line["exception"] is not None
        case "attention":
            return (line["source"] == "future") == ("predicts_next" in line)
        case "schedule":
            return line["advance"] is None or line["position"] is not None
        case "preference":
            return "frac_reward_zero_std" not in line or "reward" in line
        case kind if kind in _COME_WITH:
            flag, key = _COME_WITH[kind]
            return bool(line.get(flag)) == (key in line)
    return True


def _settings_agree(values: Line) -> bool:
    return (
        _fits(values, _SETTINGS)
        and ("objective" in values or values.get("trainer") not in _OBJECTIVE_TRAINERS)
        and ("beta" in values or values.get("trainer") != "DPOTrainer")
        and ("epsilon" in values or values.get("optimizer") not in ("Adam", "AdamW"))
    )


@functools.cache
def _shapes_of(kind: str) -> tuple[str, ...]:
    known = fields(KINDS[kind])
    required = [one for one in known if one.name == "step" or one.default is one.default_factory is MISSING]
    usual = " ".join(f"{one.name}~" for one in required)  # the type refuses a null where none may be
    return tuple(f"event run {shape.replace('*', usual)}" for shape in _SHAPES.get(kind, ["*"]))


def _fits(line: Line, shapes: tuple[str, ...]) -> bool:
    nulls = tuple(key for key, value in line.items() if value is None) if None in line.values() else ()
    return _has_any_shape(tuple(line), nulls, shapes)


@functools.lru_cache(maxsize=1024)
def _has_any_shape(keys: tuple[str, ...], nulls: tuple[str, ...], shapes: tuple[str, ...]) -> bool:
    return any(_has_shape(set(keys), set(nulls), shape) for shape in shapes)


def _has_shape(keys: set[str], nulls: set[str], shape: str) -> bool:
    expected, nullable = set[str](), set[str]()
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
