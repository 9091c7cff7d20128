"""A step's samples for the terminal."""

from collections.abc import Sequence

from trainwreck.analysis.inspection import Inspection
from trainwreck.analysis.sources.attribution import Source
from trainwreck.analysis.step_samples import is_costly
from trainwreck.report.marked_tokens import legend, marked_lines
from trainwreck.report.style import PLAIN, Style
from trainwreck.report.table import cell
from trainwreck.report.text import counted, figure, plain
from trainwreck.run.samples import Sample, answer_span

INDENT = "   "
PIPE_WIDTH = 100
MOST_NUMBERS = 8
MOST_SOURCES = 8
WHOLE = 0.9
SPAN_CHARACTERS = 80


def inspection_text(inspection: Inspection, style: Style = PLAIN, *, top: int, full: bool = False) -> str:
    samples = inspection.samples
    blocks = [_heading(inspection, style)]
    blocks += [_sample(inspection, index, style, full) for index in range(min(top, len(samples)))]
    if len(samples) > top:
        share = sum(sample.share or 0 for sample in samples[top:])
        held = f", with {share:.0%} of the loss" if share > 0 else ""
        more = counted(len(samples) - top, "more sample")
        blocks.append([f"{more}{held}. --top {len(samples)} shows all."])
    return "\n\n".join("\n".join(block) for block in blocks)


def step_facts(inspection: Inspection) -> list[str]:
    """What to know about a step before reading its samples."""
    usual = inspection.usual_loss
    before = "" if usual is None else f", against a median of {figure(usual)} in the steps before"
    heard = {sample.rank for sample in inspection.samples}
    spread = f" on {len(heard)} ranks" if len(heard) > 1 else ""
    facts = [f"Loss {figure(inspection.loss)}{before}. {counted(len(inspection.samples), 'sample')}{spread}."]
    bare = [rank for rank in inspection.missing_ranks if rank in heard]
    silent = [rank for rank in inspection.missing_ranks if rank not in heard]
    if inspection.damaged:
        facts.append("This step's batch is damaged in the recording: only its rows and figures are known.")
    elif not inspection.kept:
        facts.append("This step's batch was not kept: only its rows and figures are known.")
    elif bare:
        facts.append(f"No batch was kept from {_numbered('rank', bare)}, only rows and figures.")
    if inspection.nearest_kept:
        facts.append(f"Kept nearby: {_numbered('step', inspection.nearest_kept)}.")
    if silent:
        facts.append(
            f"No batch was kept from {_numbered('rank', silent)}: shares count the other ranks only."
        )
    return facts


def sample_name(sample: Sample) -> str:
    return "row unknown" if sample.row is None else f"row {sample.row}"


def sample_facts(sample: Sample) -> list[str]:
    figures = [f"rank {sample.rank}", f"micro-batch {sample.micro_batch}"]
    if sample.loss is not None:
        figures.append(f"loss {figure(sample.loss)}")
    if sample.length and (sample.supervised_tokens is None or "label" in sample.answers):
        figures.append(counted(sample.length, "token"))
    elif sample.length:
        figures.append(f"{sample.supervised_tokens:,} of {counted(sample.length, 'token')} supervised")
    facts = [", ".join(figures)]
    if sample.answers:
        facts.append(answers_text(sample))
    if sample.row_note:
        facts.append(f"Row: {plain(sample.row_note)}")
    if sample.other_inputs:
        shapes = (f"{plain(name)} {list(shape)}" for name, shape in sample.other_inputs.items())
        facts.append(f"Kept by shape only: {', '.join(shapes)}")
    return facts


def answers_text(sample: Sample) -> str:
    answers = sample.answers
    if "end_label" in answers:
        return f"Answer {_span(sample, 'label')}, prediction {_span(sample, 'prediction')}"
    if answers.keys() == {"pair", "chosen", "margin"}:
        side = "chosen" if answers["chosen"] else "rejected"
        return f"The {side} side of pair {answers['pair']:g}, whose margin is {answers['margin']:.4g}"
    listed = ", ".join(f"{plain(name)} {_number_or_classes(value)}" for name, value in answers.items())
    return listed[:1].upper() + listed[1:]


def _span(sample: Sample, name: str) -> str:
    span = answer_span(sample.answers, name)
    text = "".join(token.text for token in sample.tokens[span]).strip()
    quoted = f"'{cell(text, SPAN_CHARACTERS)}' " if sample.text else ""
    return f"{quoted}(tokens {span.start} to {span.stop - 1})"


def _number_or_classes(value: float | list[int]) -> str:
    return str(value) if isinstance(value, list) else f"{value:.6g}"


def _heading(inspection: Inspection, style: Style) -> list[str]:
    title = f"Step {inspection.step}"
    if inspection.runs > 1:
        title += f" of run {inspection.run} (the recording holds runs 0 to {inspection.runs - 1}; see --run)"
    if inspection.chosen_by:
        title += f", where {inspection.chosen_by} points"
    lines = [style.paint(title, "bold"), *map(style.fill, step_facts(inspection))]
    if any(sample.tokens for sample in inspection.samples):
        lines.append(legend(inspection.costly_above, style))
    elif inspection.kept and not any(sample.text for sample in inspection.samples):
        lines.append("The recording holds no text for this step.")
    if inspection.data_file:
        lines.append(f"The sources are in {plain(inspection.data_file)}.")
    elif any(s.row is None and s.text for s in inspection.samples):
        lines.append("Some rows are unknown: --data FILE finds them by their content.")
    return lines


def _sample(inspection: Inspection, index: int, style: Style, full: bool) -> list[str]:
    sample = inspection.samples[index]
    title = f"{index + 1}. {sample_name(sample)}"
    if sample.share is not None:
        title += f", {sample.share:.0%} of the step's loss"
    facts = sample_facts(sample)
    if inspection.sources is not None:
        costly = sum(is_costly(token, inspection.costly_above) for token in sample.tokens)
        facts += _source_lines(inspection.sources[index], costly, full)
    lines = [style.paint(title, "bold"), *(style.fill(fact, INDENT) for fact in facts)]
    gutter = INDENT + style.paint("| ", "dim")
    if sample.tokens:
        width = (style.width or PIPE_WIDTH) - len(INDENT) - len("| ")
        marked = marked_lines(sample.tokens, inspection.costly_above, width, style, full)
        lines += [gutter + line for line in marked]
    elif sample.text:
        lines.append(gutter + plain(sample.text))
    return lines


def _source_lines(sources: Sequence[Source], costly: int, full: bool) -> list[str]:
    if not sources:
        return ["Source: not found in the data file"]
    shown = sources if full else sources[:MOST_SOURCES]
    lines = [_source_line(source, costly) for source in shown]
    unplaced = costly - sum(source.costly_tokens for source in sources)
    if unplaced > costly / 2:  # or the sound rows beside them would get the blame
        lines.append(f"High-loss tokens outside the text that matches the file: {unplaced:,} of {costly:,}")
    if len(shown) < len(sources):
        lines.append(f"Source: {counted(len(sources) - len(shown), 'more row')}; --full shows them")
    return lines


def _source_line(source: Source, costly: int) -> str:
    place = f"row {source.row}" if source.line is None else f"line {source.line} (row {source.row})"
    facts = [place]
    if source.part < WHOLE:
        facts.append(f"{source.part:.0%} of its text")
    if source.loss is not None:
        facts.append(f"loss {figure(source.loss)}")
    if source.costly_tokens:
        facts.append(f"holds {source.costly_tokens:,} of the {counted(costly, 'high-loss token')}")
    twins = f"; it could also be {_numbered('row', source.same_as)}" if source.same_as else ""
    return f"Source: {', '.join(facts)}{twins}"


def _numbered(noun: str, numbers: Sequence[int]) -> str:
    """`rank 1`, `rows 4, 7`."""
    listed = ", ".join(map(str, numbers[:MOST_NUMBERS])) + (", ..." if len(numbers) > MOST_NUMBERS else "")
    return f"{noun}{'s' if len(numbers) > 1 else ''} {listed}"
