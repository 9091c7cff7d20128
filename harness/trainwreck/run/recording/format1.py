"""Rewrites the lines of recording format 1 as those of today's format."""

from collections.abc import Callable

from trainwreck.run.recording.format1_shapes import Line, could_be_written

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
_INPUT_COUNTS = ("rows", "tokens", "with_bos", "double_bos", "unknown_tokens", "unmasked_padding")


def migrate(line: Line) -> Line:
    """Raises ValueError for a damaged line."""
    if not could_be_written(line):
        raise ValueError("format 1 has no line of this shape")
    kind = line["event"]
    if names := _RENAMED.get(kind):
        line = {names.get(key, key): value for key, value in line.items()}
    if kind in _ADDED:
        line |= _ADDED[kind](line)
    return line


def _step(line: Line) -> Line:
    return {
        flag: bool((0, 1).index(line[flag])) for flag in ("skipped", "grad_norm_is_share") if flag in line
    }


def _output_rows(line: Line) -> Line:
    return {"module": line.get("module"), "tokens": [{"name": None, **row} for row in line.get("tokens", ())]}


def _terminator(line: Line) -> Line:
    token = {"id": line["id"], "text": line["text"]} if "id" in line else None
    return {"token": token, "is_eos": line.get("is_eos", False)}


def _update(line: Line) -> Line:
    """Format 1 left `outside` empty where those weights were updated in another way."""
    movement = {"too_coarse": None, "too_coarse_now": None, **line} if "unchanged" in line else None
    return {"movement": movement, "outside_moved": False, "copied_values": 0}


def _load(line: Line) -> Line:
    """Format 1 counted only the weights that it held to be lost, and knew no other count."""
    lost, expected = line["lost"], line.get("expected")
    counts = {"tensors": expected, "offered": expected, "missing": lost, "unexpected": lost, "misnamed": lost}
    return counts | {"model": line.get("number", line.get("makes_up_for"))}


_ADDED: dict[str, Callable[[Line], Line]] = {
    "blind-spot": lambda line: {"failed": line["why"].startswith("the recorder failed")},
    "formatter": lambda line: {} if line["pretokenized"] else {"rows": 0, "without_format": 0},
    "labels": lambda line: {} if "rows" in line else dict.fromkeys(_INPUT_COUNTS, 0),
    "load": _load,
    "loss-form": lambda line: {"criteria": _CRITERIA[line["fault"]]},
    "output-rows": _output_rows,
    "step": _step,
    "terminator": _terminator,
    "update": _update,
}
