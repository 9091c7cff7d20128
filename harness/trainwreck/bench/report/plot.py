"""A case's arms as one SVG: the curves of the first seed, and every seed's outcome against the bound."""

import hashlib
import io
import math
import re
import textwrap
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from trainwreck.bench.case import BROKEN, FIXED, HEALTHY
from trainwreck.bench.results import CaseResult, Curve
from trainwreck.report.text import plain

_PANELS = {"loss": "Logged loss", "eval_loss": "Evaluation loss", "grad_norm": "Gradient norm"}
_MAIN_COLOURS = {BROKEN: "#d1242f", FIXED: "#0969da", HEALTHY: "#0969da"}
_OTHER_COLOURS = ("#e69f00", "#8250df", "#1a9e77", "#8c564b", "#e377c2", "#7f7f7f")
_GREY = "#57606a"
_LOG_SCALE_FROM_RATIO = 50
_SAME_PLACE = 0.008  # of a panel's height: about a line's width
_HIDDEN_SHARE = 0.6  # of a line's points
_DASH = 4  # line widths
_WIDTH, _CURVES_HEIGHT, _ROW_HEIGHT = 9.0, 2.6, 0.22  # inches
_STYLE: dict = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#afb8c1",
    "axes.labelcolor": _GREY,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "path.simplify_threshold": 0.5,
}


def plotted_digest(case: CaseResult) -> str:
    """Names what a plot shows. The SVG holds it, so a stale one is found without drawing it again."""
    shown = [case.measure, str(case.bound), [(run.arm, run.outcome, run.curves) for run in case.runs]]
    return hashlib.sha256(repr(shown).encode()).hexdigest()[:16]


def arms_svg(case: CaseResult) -> str:
    others = [arm for arm in case.arms if arm not in _MAIN_COLOURS]
    colours = {arm: colour for arm, colour in _MAIN_COLOURS.items() if arm in case.arms}
    colours |= {arm: _OTHER_COLOURS[i % len(_OTHER_COLOURS)] for i, arm in enumerate(others)}
    curves = {
        name: {run.arm: run.curves[name] for run in case.runs if run.curves.get(name)} for name in _PANELS
    }
    curves = {name: arms for name, arms in curves.items() if any(len(curve) > 1 for curve in arms.values())}
    heights = [_CURVES_HEIGHT] * bool(curves) + [0.7 + _ROW_HEIGHT * len(colours)]
    drawn = io.StringIO()
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": case.id}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the viewer's fonts draw the text, not matplotlib's
        figure = Figure(figsize=(_WIDTH, sum(heights)), layout="constrained")
        rows = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        if curves:
            panels = rows[0].subplots(1, len(curves), squeeze=False)[0]
            for axes, (name, arms) in zip(panels, curves.items(), strict=True):
                _draw_curves(axes, _PANELS[name], arms, colours)
            keys = [Line2D([], [], color=colour, label=arm) for arm, colour in colours.items()]
            if any(
                value is None for arms in curves.values() for curve in arms.values() for _, value in curve
            ):
                keys.append(Line2D([], [], color=_GREY, marker="x", markersize=4, ls="", label="not finite"))
            rows[0].legend(handles=keys, loc="outside upper left", ncols=6, frameon=False, handlelength=1.2)
        _draw_outcomes(rows[-1].subplots(), case, colours)
        figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return _compacted(drawn.getvalue(), plotted_digest(case))


def _draw_curves(axes: Axes, title: str, arms: dict[str, Curve], colours: dict[str, str]) -> None:
    finite = [value for curve in arms.values() for _, value in curve if value is not None]
    axes.set_yscale(_scale(finite))
    styles = _line_styles(axes, arms)
    lane = 0
    for arm, curve in arms.items():
        values = [math.nan if value is None else value for _, value in curve]
        lone = "." if sum(map(math.isfinite, values)) < 3 else ""
        axes.plot([step for step, _ in curve], values, marker=lone, color=colours[arm], **styles[arm])
        if lost := [step for step, value in curve if value is None]:
            # Along the top, each arm in a lane of its own.
            lost = lost[:: math.ceil(len(lost) / 20)]
            top = [0.98 - 0.05 * lane] * len(lost)
            axes.plot(lost, top, "x", markersize=4, transform=axes.get_xaxis_transform(), color=colours[arm])
            lane += 1
    axes.set_ymargin(0.05 + 0.06 * lane)
    _tidy(axes.yaxis)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="#eaeef2")
    axes.set(title=title, xlabel="step")


def _line_styles(axes: Axes, arms: dict[str, Curve]) -> dict[str, dict]:
    """Lines that would hide each other are dashed, so that their colours take turns."""
    scaled = axes.yaxis.get_transform().transform
    heights = {
        arm: {step: float(scaled([value])[0]) for step, value in curve if value is not None}
        for arm, curve in arms.items()
    }
    everything = [height for points in heights.values() for height in points.values()]
    near = _SAME_PLACE * (max(everything, default=0) - min(everything, default=0))
    top_first = sorted(arms, key=lambda arm: (arm != FIXED, arm not in _MAIN_COLOURS))
    bundles: list[list[str]] = []
    for arm in top_first:
        along = (one for one in bundles if any(_runs_along(heights[arm], heights[up], near) for up in one))
        if bundle := next(along, None):
            bundle.append(arm)
        else:
            bundles.append([arm])
    styles = {}
    for bundle in bundles:
        for depth, arm in enumerate(bundle, 1):
            styles[arm] = {
                "zorder": 3 - top_first.index(arm) / len(arms),
                "lw": 1.8 if len(bundle) > 1 else 1.4 if arm in _MAIN_COLOURS else 0.9,
                "ls": (0, (_DASH * depth, _DASH * (len(bundle) - depth))) if depth < len(bundle) else "-",
                "markersize": 2 + 4 * depth,
            }
    return styles


def _runs_along(line: dict[int, float], other: dict[int, float], near: float) -> bool:
    if not line or not other:
        return False
    beside = np.interp(list(line), list(other), list(other.values()), left=math.nan, right=math.nan)
    return bool(np.mean(np.abs(beside - list(line.values())) <= near) >= _HIDDEN_SHARE)


def _draw_outcomes(axes: Axes, case: CaseResult, colours: dict[str, str]) -> None:
    everything = [case.bound.limit]
    for row, (arm, colour) in enumerate(colours.items()):
        outcomes = case.outcomes(arm)
        axes.plot(
            outcomes, [row] * len(outcomes), "o", color=colour, markersize=6, alpha=0.7, markeredgewidth=0
        )
        everything += outcomes
    axes.set_xscale(_scale(everything))
    axes.axvline(case.bound.limit, color=_GREY, lw=1, ls="--")
    left, right = axes.get_xlim()
    axes.axvspan(case.bound.limit, left if case.bound.at_least is None else right, color="#dafbe1", zorder=0)
    title = textwrap.fill(f"{plain(case.measure).rstrip('.')} (green: {case.bound})", 105)
    axes.set(xlim=(left, right), ylim=(len(colours) - 0.4, -0.6), title=title)
    axes.set_yticks(range(len(colours)), list(colours))
    _tidy(axes.xaxis)


def _scale(values: list[float]) -> str:
    return "log" if values and 0 < min(values) * _LOG_SCALE_FROM_RATIO < max(values) else "linear"


def _tidy(axis: matplotlib.axis.Axis) -> None:
    axis.set_major_locator(
        LogLocator(numticks=6) if axis.get_scale() == "log" else MaxNLocator(5, steps=[1, 2, 5, 10])
    )
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def _compacted(svg: str, digest: str) -> str:
    """Only the element, with coordinates to a tenth of a point, and a font that every viewer has."""
    svg = svg[svg.index("<svg") :].replace("<svg", f'<svg role="img" data-shows="{digest}"', 1)
    svg = re.sub(r"<[^>]+>", lambda tag: _compacted_tag(tag[0]), svg)
    return re.sub(r">\s+<", "><", svg)


def _compacted_tag(tag: str) -> str:
    tag = re.sub(r'<g id="\w+_\d+"', "<g", tag)
    tag = re.sub(r"'DejaVu Sans'[^;\"]*", "sans-serif", tag)
    tag = re.sub(r' transform="rotate\(-0 [^"]*"', "", tag)
    return re.sub(r"\s+", " ", re.sub(r"(\.\d)\d+", r"\1", tag))
