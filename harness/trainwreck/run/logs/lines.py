"""What one line of a console says: its labelled numbers, its counter, and whether it is about an evaluation."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from trainwreck.run.logs.console import ESCAPE_CODE
from trainwreck.run.logs.names import JUDGED, is_evaluation, is_loss, name_of, spelling_of

MAX_LINE = 4000  # characters
MAX_PREFIX_WORDS = 10  # a time, a rank or a logger's name before a row
_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?![\d.])|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_IS_A_NUMBER = re.compile(_NUMBER, re.IGNORECASE)
_FIRST_WORDS = (
    "train|training|val|valid|validation|eval|test|grad|gradient|learning|global|lm|skipped|nan|micro"
)
_PAIR = re.compile(
    rf"(?<![\w/])((?:(?:{_FIRST_WORDS}) )?[a-z][\w/]{{0,60}}+(?: (?:scale|size|value|ppl))?)(?:\((?:train|val|test)\))?"
    rf"(?: *[:=] *| +)(?:\[ *|tensor\()?({_NUMBER})(?![\w%]|\.\d)(?: */ *(\d{{1,12}})| \(({_NUMBER})\))?",
    re.IGNORECASE,
)
_COUNTER = re.compile(  # no date, and behind a time or a rank only where Keras' bar or clock follows
    r"(?:^|[\[|]| (?=\d+/\d+ (?:\[[=>.]|\u2501|- \d+m?s))) *(\d{1,12})/ *(\d{1,12})(?=\]| (?!\d\d:))"
)
_WORTH_READING = re.compile(r"loss|epoch|step|iter|ppl|perplexity|tel:|trl:|evaluat|^\s*\d+/\d")
_EVALUATING = re.compile(
    r"\b(?:val|valid|validat(?:ion|ing)|eval|evaluat(?:ion|ing)|test|testing)\b(?![./-])", re.IGNORECASE
)
_TRAINING = re.compile(r"\btrain(?:ing)?\b(?![./-])", re.IGNORECASE)
# Shows the mean of its epoch so far.
_KERAS_BAR = re.compile(r"=>\.|\[>?\.{3}|^ *\d+/\d+ \u2501|\d/\d+ \u2501+ +(?:\d+m?s|[\d:]+) \d+[mu]?s/step")
_COLUMNS = re.compile(r"(?<!\S)epochs? [^\d:=]*+$", re.IGNORECASE)
_COUNTS_ONLY_HERE = ("s", "it")
_PERPLEXITY = ("ppl", "perplexity")


@dataclass
class Line:
    figures: dict[str, float]
    step: int | None = None
    total: int | None = None  # of the counter that gave `step`
    counter: str = ""  # the word before `step`, if there is one
    epoch: float | None = None  # as it was last given, on this line or above it
    is_running_mean: bool = False
    is_on_a_bar: bool = False

    @property
    def losses(self) -> list[str]:
        """Of training."""
        return [name for name in self.figures if is_loss(name) and not is_evaluation(name)]


def read_lines(text: Iterable[str]) -> Iterator[Line]:
    """The lines that hold a figure that is judged, or a step."""
    epoch, columns, under_a_heading, before = None, list[str](), False, ""
    for whole in text:
        is_an_echo, before = whole == before and epoch is not None, whole  # by another rank or another logger
        if is_an_echo or not (_WORTH_READING.search(whole.lower()) or (columns and "/" in whole)):
            continue
        for part in filter(None, whole.split("\b")):
            plain = ESCAPE_CODE.sub("", part)[:MAX_LINE]
            plain = plain if plain.isascii() else unicodedata.normalize("NFKC", plain).replace("\u2212", "-")
            plain = plain.replace("\t", " ")
            if (heading := _COLUMNS.search(plain)) and any(map(is_loss, heading[0].split())):
                columns = heading[0].split()
            elif columns:
                plain = _as_pairs(plain.split(), columns) or plain
            line, says_evaluating = _read_line(plain, under_a_heading)
            line.is_on_a_bar = "%|" in part or "\u2501" in part
            epoch = line.epoch = epoch if line.epoch is None else line.epoch
            has_a_loss = any(map(is_loss, line.figures))
            under_a_heading = says_evaluating and line.step is None and not line.figures
            if has_a_loss or (line.counter and any(name_of(name) in JUDGED for name in line.figures)):
                yield line


def _as_pairs(words: list[str], columns: list[str]) -> str | None:
    """A row under these columns, from its epoch on. A date such as 05/06 looks like one, but no losses follow it."""
    for start in range(min(len(words) - len(columns), MAX_PREFIX_WORDS) + 1):
        cells = list(zip(columns, words[start:], strict=False))
        losses = (word for name, word in cells if is_loss(name))
        if re.fullmatch(r"\d+/\d+", words[start]) and all(map(_IS_A_NUMBER.fullmatch, losses)):
            return " ".join(f"{name}={word}" for name, word in cells)
    return None


def _read_line(text: str, under_a_heading: bool) -> tuple[Line, bool]:
    line, means, unlabelled, end = Line({}), dict[str, float](), [], 0
    steps: list[tuple[str, int, int | None]] = []  # each counter, its step and its total
    for pair in _PAIR.finditer(text):
        raw, value = pair[1].strip().lower().removesuffix(" value"), float(pair[2].replace(",", ""))
        if not any(map(is_loss, line.figures)):
            names_a_split = "(" in pair[0][: len(raw) + 1] or _EVALUATING.fullmatch(raw)
            unlabelled.append(text[end : pair.end() if names_a_split else pair.start()])
        counts = raw in _COUNTS_ONLY_HERE and (not pair.start() or pair[0] == f"{pair[1]}:{pair[2]}")
        end, name = pair.end(), "step" if counts else name_of(raw)
        if name == "epoch" or (raw == "train" and text[end : end + 2] == " ["):
            line.epoch = value if line.epoch is None and math.isfinite(value) else line.epoch
        elif name == "step":
            if value.is_integer() and 0 <= value < 2**53:
                steps.append((raw, int(value), int(pair[3] or 0) or None))
        elif raw not in line.figures and not raw.endswith(" ppl"):
            line.figures[raw] = value
            means |= {raw: float(pair[4].replace(",", ""))} if pair[4] else {}
    bare = (one for one in _COUNTER.finditer(text) if not text[: one.start() + 1].lower().endswith("epoch ["))
    if steps:
        steps.sort(key=lambda one: ("global" not in one[0], one[0] == "batch"))
        line.counter, line.step, line.total = steps[0]
    elif counter := next(bare, None):
        line.step, line.total = int(counter[1]), int(counter[2])
    line.is_running_mean = bool(_KERAS_BAR.search(text)) and (line.step is None or line.step != line.total)

    opening = " ".join(unlabelled) if line.figures else text
    says_evaluating = bool(_EVALUATING.search(opening)) and not _TRAINING.search(opening)
    if not any(map(is_loss, line.figures)):
        _perplexity_as_loss(line)
    is_bare = not any(map(is_evaluation, filter(is_loss, line.figures)))
    if is_bare and (says_evaluating or (under_a_heading and line.step is None)):
        # A line for each batch may give the mean so far in brackets.
        own = [name for name in line.losses if not _TRAINING.match(name.replace("_", " "))]
        for name in own:
            value = line.figures.pop(name)
            line.figures["eval_loss" if name_of(name) == "loss" else f"eval_{name}"] = means.get(name, value)
        if own and (not line.counter or line.total):
            line.step = line.total = None
    return line, says_evaluating


def _perplexity_as_loss(line: Line) -> None:
    for name, value in list(line.figures.items()):
        *split, last = spelling_of(name).split("_")
        if last in _PERPLEXITY and not value < 1:
            line.figures[" ".join([*split, "loss"])] = math.log(value)
