"""The architectures' results as text: what is unsafe for a few models, or the causes for all of them."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from trainwreck.bench.pairs.architectures.catalogue import HEADS, PROPERTIES
from trainwreck.bench.pairs.architectures.causes import causes_of, known_causes
from trainwreck.bench.pairs.architectures.result import ArchitectureResult, tally
from trainwreck.bench.pairs.results import PairResults
from trainwreck.report.text import plain

LIBRARIES = ("transformers", "trl", "peft", "accelerate", "torch")
_WIDTH, _MOST_NAMES = 110, 6
Results = list[ArchitectureResult]


def report(results: PairResults, baseline: PairResults | None, file: Path, in_full: bool) -> str:
    found = results.architectures
    lines = [", ".join(f"{name} {results.versions[name]}" for name in LIBRARIES if name in results.versions)]
    lines += _advice(found) if in_full else _overview(found)
    if baseline:
        worse = results.regressions(baseline)
        lines += ["", f"Worse than in the baseline: {len(worse) or 'none'}"]
        lines += [f"  {' '.join(one.key())}: {one.verdict}, {one.detail}" for one in worse]
    lines += ["", tally(one.verdict for one in found), f"All results: {file}"]
    return "\n".join(plain(line) for line in lines)


def grouped(
    results: Iterable[ArchitectureResult], by: Callable[[ArchitectureResult], str]
) -> dict[str, Results]:
    groups = defaultdict(list)
    for one in results:
        groups[by(one)].append(one)
    return groups


def coverage(results: Results) -> Iterator[tuple[str, int, int, int]]:
    """For each head: the types that were built and tested, how many of them without an image, and all types."""
    by_head = grouped(results, lambda one: one.head)
    for head in (head for head in HEADS if head in by_head):
        tested = [one for one in by_head[head] if one.was_tested()]
        groups = (tested, [one for one in tested if one.text_only], by_head[head])
        built, text_only, total = (len({one.model_type for one in group}) for group in groups)
        yield head, built, text_only, total


def _advice(results: Results) -> Iterator[str]:
    for title, group in grouped(results, lambda one: f"{one.model or one.model_type} as {one.head}").items():
        yield from ("", title + (", without images" if group[0].text_only else ""))
        for verdict, label in (("differs", "UNSAFE"), ("by-design", "unsafe by design")):
            for one in (one for one in group if one.verdict == verdict):
                yield from _wrapped(f"{label}: {one.property}: {one.detail}", 2)
                yield from _difference(one)
        untested = grouped((one for one in group if not one.was_tested()), _reason)
        for reason, ones in untested.items():
            names = "anything" if len(ones) == len(group) > 1 else ", ".join(one.property for one in ones)
            yield from _wrapped(f"not tested for {names}: {reason}", 2)
            if ones[0].cause:
                yield from _difference(ones[0])
        if same := [one.property for one in group if one.verdict == "same"]:
            yield from _wrapped(f"same: {', '.join(same)}", 2)


def _reason(result: ArchitectureResult) -> str:
    built = "no tiny model could be run; it " if result.verdict == "unbuilt" and result.source else ""
    return f"{built}{result.detail}" + (f" ({result.source})" if result.source else "")


def _difference(result: ArchitectureResult) -> Iterator[str]:
    causes, promise = causes_of(result), PROPERTIES[result.property]
    rows = (
        [("Gap", f"{result.gap:.2g}, where rounding gives {result.noise:.1g}")] if result.was_tested() else []
    )
    rows += [("Why", cause.why) for cause in causes] or [("Why", f"Not known. Expected: {promise.promise}")]
    sources = [cause.source for cause in causes if cause.source] or [result.source or ""]
    rows += [("Source", source) for source in sources if source]
    rows += [("Instead", cause.instead) for cause in causes] or [("Instead", promise.instead)]
    rows += [("Report", cause.report) for cause in causes if cause.report]
    for label, text in rows:
        yield from _wrapped(f"{label}: {text}", 6)


def _overview(results: Results) -> Iterator[str]:
    yield ""
    for head, built, text_only, total in coverage(results):
        yield f"{head}: {built} of {total} types built and tested" + (
            f", {text_only} without images" if text_only else ""
        )
    for verdict, title in (("differs", "Differences"), ("by-design", "By design")):
        chosen = (one for one in results if one.verdict == verdict)
        groups = grouped(chosen, lambda one: one.cause or f"no known cause ({one.property}: {one.detail})")
        yield from ("", f"{title}, by cause:") if groups else ()
        for cause, group in sorted(
            groups.items(), key=lambda item: (item[0] in known_causes(), -len(item[1]))
        ):
            names = list(dict.fromkeys(one.model_type for one in group))
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            yield from _wrapped(f"{cause}: {', '.join(names[:_MOST_NAMES])}{more}", 2)
    yield from ("", "For one model's causes and what to do: trainwreck pairs --model TYPE")


def _wrapped(text: str, indent: int) -> list[str]:
    margins = {"initial_indent": " " * indent, "subsequent_indent": " " * (indent + 2)}
    return textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False, **margins)  # type: ignore[arg-type]
