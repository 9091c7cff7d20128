"""Rewrites the lines of recording format 1 as those of today's format."""

from collections.abc import Callable
from typing import Any

Line = dict[str, Any]

_RENAMED = {
    "nan-origin": {"pass": "stage"},
    "preference": {
        "frac_reward_zero_std": "equal_groups",
        "completions/clipped_ratio": "cut_completions",
        "rewards/chosen": "chosen_reward",
        "rewards/rejected": "rejected_reward",
    },
}
_INPUT_COUNTS = ("rows", "tokens", "with_bos", "double_bos", "unknown_tokens", "unmasked_padding")


def migrate(line: Line) -> Line:
    kind = line["event"]
    if names := _RENAMED.get(kind):
        line = {names.get(key, key): value for key, value in line.items()}
    return line | _ADDED[kind](line) if kind in _ADDED else line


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
    return {"movement": {"too_coarse": None, "too_coarse_now": None, **line} if "unchanged" in line else None}


_ADDED: dict[str, Callable[[Line], Line]] = {
    "blind-spot": lambda line: {"failed": line["why"].startswith("the recorder failed")},
    "formatter": lambda line: {} if line["pretokenized"] else {"rows": 0, "without_format": 0},
    "labels": lambda line: {} if "rows" in line else dict.fromkeys(_INPUT_COUNTS, 0),
    "output-rows": _output_rows,
    "step": _step,
    "terminator": _terminator,
    "update": _update,
}
