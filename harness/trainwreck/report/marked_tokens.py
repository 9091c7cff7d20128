"""A sample's tokens for the terminal: in colour, or with a line of marks under each line of text."""

from collections.abc import Sequence
from itertools import groupby

from rich.cells import cell_len

from trainwreck.analysis.step_samples import is_costly
from trainwreck.report.style import Style
from trainwreck.report.text import counted, plain
from trainwreck.run.samples import Token

MOST_LINES = 6
_MARKS = {"masked": " ", "supervised": "-", "costly": "^"}

Line = list[tuple[str, str]]  # each token's text and role


def legend(costly_above: float, style: Style) -> str:
    costly = f"high-loss (above {costly_above:.1f})"
    if style.colour:
        masked = _paint("not supervised", "masked", style)
        return f"Tokens: {masked}, supervised, {_paint(costly, 'costly', style)}."
    return f"Under the text, --- marks supervised tokens and ^^^ marks {costly} ones."


def marked_lines(
    tokens: Sequence[Token], costly_above: float, width: int, style: Style, full: bool
) -> list[str]:
    lines = _wrap(tokens, costly_above, width)
    shown = set(range(len(lines))) if full else _most_telling(lines)
    output = []
    for is_shown, group in groupby(enumerate(lines), key=lambda item: item[0] in shown):
        stretch = [line for _, line in group]
        if is_shown:
            output += [text for line in stretch for text in _render(line, style)]
        else:
            roles = [role for line in stretch for _, role in line]
            hidden = f"{counted(len(roles), 'token')}, {roles.count('costly'):,} with a high loss"
            output.append(style.paint(f"[... {hidden}; --full shows them ...]", "dim"))
    return output


def _wrap(tokens: Sequence[Token], costly_above: float, width: int) -> list[Line]:
    lines: list[Line] = [[]]
    used = 0
    for token in tokens:
        text = plain(token.text)
        role = "costly" if is_costly(token, costly_above) else "supervised" if token.supervised else "masked"
        # Near the margin, a new word starts a new line, so that most words stay whole.
        margin = width * 7 // 8 if text.startswith(" ") else width
        if lines[-1] and used + cell_len(text) > margin:
            lines.append([])
            used = 0
        lines[-1].append((text, role))
        used += cell_len(text)
    return lines


def _most_telling(lines: Sequence[Line]) -> set[int]:
    """Both ends, where special tokens go wrong, and the costliest lines between them."""
    if len(lines) <= MOST_LINES + 1:
        return set(range(len(lines)))
    roles = [[role for _, role in line] for line in lines]
    order = [(-own.count("costly"), "supervised" not in own) for own in roles]
    inner = sorted(range(1, len(lines) - 1), key=order.__getitem__)
    return {0, len(lines) - 1, *inner[: MOST_LINES - 2]}


def _render(line: Line, style: Style) -> list[str]:
    runs = [(role, "".join(text for text, _ in run)) for role, run in groupby(line, key=lambda p: p[1])]
    if style.colour:
        return ["".join(_paint(text, role, style) for role, text in runs)]
    marks = "".join(_MARKS[role] * cell_len(text) for role, text in runs).rstrip()
    return ["".join(text for _, text in runs), *([marks] if marks else [])]


def _paint(text: str, role: str, style: Style) -> str:
    return text if role == "supervised" else style.paint(text, "dim" if role == "masked" else role)
