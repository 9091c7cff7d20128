"""What to type, and at which line, to make a change for good."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from trainwreck.detectors.base import Location
from trainwreck.run.literals import code_lines
from trainwreck.run.measurements.context import Place
from trainwreck.run.model import Run
from trainwreck.why.changes import HIGHER, LOWER, conditions_of, peak_rate

MAX_SCRIPT_BYTES = 2**20
_HALF = r"(float16|bfloat16|half)\b"


@dataclass(frozen=True)
class Edit:
    fix: str
    setting: str | None
    location: Location | None


@dataclass(frozen=True)
class _Way:
    """One way in which scripts write a setting."""

    fix: str
    setting: str | None = None
    pattern: str = ""  # of the line. By default, the setting as a keyword argument
    role: str = ""  # of the call to which the setting is added, where the script leaves it out

    def is_on(self, line: str) -> bool:
        return bool(re.search(self.pattern or rf"\b{self.setting}\s*=(?!=)", line))


def edits_for(
    change: str, factor: float, plain: Run, changed: Run, scripts: Sequence[Path] = ()
) -> list[Edit]:
    """`scripts` are searched too, since the recorder does not know the place of every call."""
    casts = [place for place in changed.events_of(Place) if place.role == "cast"]
    places = [*casts, *plain.events_of(Place)]
    sources = [list(_recorded_lines(places)), list(_lines_of_files(places, scripts))]
    return [_edit(ways, sources, places) for ways in _ways(change, factor, plain)]


def _edit(ways: Sequence[_Way], sources: Sequence[Sequence[Location]], places: Sequence[Place]) -> Edit:
    for config, way in product([place for place in places if place.role == "config"], ways):
        if line := config.arguments.get(way.setting or ""):
            return Edit(way.fix, way.setting, Location(config.file, line))
    for lines, way in product(sources, ways):
        if found := next((line for line in lines if way.is_on(line.text or "")), None):
            return Edit(way.fix, way.setting, found)
    for way in ways:
        if place := next((place for place in places if place.role == way.role), None):
            first_line = next(_recorded_lines([place]), Location(place.file, place.line))
            return Edit(way.fix, way.setting, first_line)
    usual = next((way for way in ways if way.role), ways[0])
    return Edit(usual.fix, usual.setting, None)


def _ways(change: str, factor: float, run: Run) -> list[list[_Way]]:
    """For each edit that is needed, its ways, likeliest first."""
    now, has_trainer = conditions_of(run)[0], "max_grad_norm" in run.settings
    if change == "float32" and "16" in run.settings.get("precision", ""):  # Lightning's
        return [[_Way('pass precision="32-true"', "precision")]]
    if change == "float32":
        weights = [_WEIGHTS] if now.half_weights or not now.autocast else []
        return [*weights, *([_autocast(run)] if now.autocast else [])]
    if change in (LOWER, HIGHER):
        return [_rate(run, factor, has_trainer)]
    if change == "shuffled":
        return [_STREAM if now.order == "stream" else _TRAINERS_ORDER if has_trainer else _ORDER]
    if change == "no-clipping":
        return [_TRAINERS_CLIPPING if has_trainer else _CLIPPING]
    return [{"no-checkpointing": _CHECKPOINTING, "eager": _ATTENTION, "no-compile": _COMPILING}[change]]


def _rate(run: Run, factor: float, has_trainer: bool) -> list[_Way]:
    gives_lr = any(place.role == "optimizer" and "lr" in place.arguments for place in run.events_of(Place))
    if has_trainer and not gives_lr:
        rate = run.settings["learning_rate"] * factor
        return [_Way(f"pass learning_rate={rate:.3g}", "learning_rate", role="arguments")]
    scaling = f"divide the rate by {1 / factor:,.0f}" if factor < 1 else f"multiply the rate by {factor:,.0f}"
    rates = run.curve("learning_rate").values
    is_known = len(rates) > 1 and rates[-1] <= rates[:-1].max()  # a warm-up hides the rate that was given
    fix = f"pass lr={(peak_rate(run) or 0) * factor:.3g}" if is_known else scaling
    return [_Way(scaling, "max_lr"), _Way(fix, "lr", role="optimizer")]


def _autocast(run: Run) -> list[_Way]:
    if flag := next((flag for flag in ("fp16", "bf16") if run.settings.get(flag)), None):
        return [_Way(f"pass {flag}=False", flag, role="arguments")]
    return [
        _Way("pass enabled=False to autocast", "enabled", r"autocast\(", role="autocast"),
        _Way('pass mixed_precision="no"', "mixed_precision"),
        _Way('pass precision="32-true"', "precision"),
    ]


_WEIGHTS = [
    _Way("pass torch_dtype=torch.float32", "torch_dtype", r"\btorch_dtype\s*=(?!.*float32\s*[,)])"),
    _Way("pass dtype=torch.float32", "dtype", rf"^(?!.*autocast).*\bdtype\s*=.*({_HALF}|auto\b|dtype\b)"),
    _Way("remove the cast to half precision", None, r"\.(half|bfloat16)\(\)"),
    _Way("use torch.float32", None, rf"^(?!.*autocast).*\btorch\.{_HALF}"),
    _Way("pass dtype=torch.float32", "dtype", r"(Model|For)\w*\.from_pretrained\(", role="model"),
    _Way('pass precision="32-true"', "precision", r"\bprecision\s*=.*16-true"),
]
_CLIPPING = [
    _Way("remove the clipping, or raise its limit", "max_norm", r"clip_grad_norm_\("),
    _Way("remove the clipping, or raise its limit", "clip_value", r"clip_grad_value_\("),
    _Way("pass gradient_clip_val=None", "gradient_clip_val"),
]
_TRAINERS_CLIPPING = [_Way("pass max_grad_norm=0", "max_grad_norm", role="arguments")]
_ORDER = [
    _Way("pass shuffle=True", "shuffle", r"\bshuffle\s*=\s*False"),
    _Way("use a sampler that shuffles", "sampler"),
    _Way("pass shuffle=True", "shuffle", r"DataLoader\(", role="loader"),
]
_TRAINERS_ORDER = [
    _Way('pass train_sampling_strategy="random"', "train_sampling_strategy"),
    _Way("use a RandomSampler", None, r"SequentialSampler\("),
    _Way("pass shuffle_dataset=True", "shuffle_dataset"),
    _Way("call .shuffle() on the training set", "train_dataset", role="trainer"),
]
_STREAM = [
    _Way("mix the sources with interleave_datasets", None, r"concatenate_datasets\("),
    _Way("give it the stream after .shuffle(buffer_size=10_000)", "train_dataset", role="trainer"),
    _Way("give it the stream after .shuffle(buffer_size=10_000)", None, r"DataLoader\(", role="loader"),
]
_ATTENTION = [
    _Way('pass attn_implementation="eager"', "attn_implementation", role="model"),
    _Way("run it under sdpa_kernel(SDPBackend.MATH)", None, r"scaled_dot_product_attention\("),
    _Way("run the model under sdpa_kernel(SDPBackend.MATH)", None, r"sdpa_kernel\(", role="forward"),
]
_CHECKPOINTING = [
    _Way("remove gradient_checkpointing_enable()", None, r"gradient_checkpointing_enable\("),
    _Way("pass use_gradient_checkpointing=False", "use_gradient_checkpointing"),
    _Way(
        "pass gradient_checkpointing=False",
        "gradient_checkpointing",
        r"\bgradient_checkpointing\s*=(?!\s*False)",
        role="arguments",
    ),
    _Way("call the function without checkpoint()", None, r"\bcheckpoint(_sequential|_wrapper)?\("),
]
_COMPILING = [
    _Way("remove the call of compile", None, r"(?<!\bre)\.compile\b"),
    _Way("pass torch_compile=False", "torch_compile", role="arguments"),
]


def _recorded_lines(places: Sequence[Place]) -> Iterator[Location]:
    """These calls are known to have run."""
    for place in places:
        for number, text in enumerate(place.source or (), place.line):
            if text:
                yield Location(place.file, number, text)


def _lines_of_files(places: Sequence[Place], scripts: Sequence[Path]) -> Iterator[Location]:
    named = {place.file for place in places if place.role != "config"}
    # A recording holds only the name of a file outside the working directory.
    files = {name: Path(name) for name in sorted(named)}
    for script in scripts:
        known = next((name for name in named if script.resolve().match(name)), str(script))
        files[known] = script
    for name, path in files.items():
        yield from (Location(name, number, text) for number, text in _code_in(path))


def _code_in(path: Path) -> list[tuple[int, str]]:
    """The lines, without strings, comments and imports."""
    try:
        source = path.read_text(encoding="utf-8-sig") if path.stat().st_size <= MAX_SCRIPT_BYTES else ""
    except (OSError, ValueError):
        return []
    lines = enumerate(code_lines(source), 1)
    return [(number, text) for number, text in lines if not re.match(r"(import|from)\s", text)]
