"""The views, each a query that a user could have written, and how an answer is printed."""

import io
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainwreck.analysis.tables.database import Answer
from trainwreck.report.text import plain

CURVE_POINTS = 20
LONGEST_CELL = 120
LONGEST_DETAIL = 60  # longer ones are packed tensors, for the detectors
_UNLIMITED_WIDTH = 2000

VIEWS = {
    "data": """
        SELECT run, phase, count(*) AS samples, nullif(count(DISTINCT row), 0) AS rows,
            round(avg(length), 1) AS mean_length, max(length) AS longest, sum(supervised = 0) AS without_labels,
            count(text) AS with_text, count(DISTINCT target) AS distinct_targets
        FROM samples GROUP BY run, phase""",
    "targets": """
        SELECT run, count(*) AS samples, nullif(count(DISTINCT row), 0) AS rows, min(row) AS first_row, target
        FROM samples WHERE phase = 'train' AND target IS NOT NULL
        GROUP BY run, target ORDER BY rows DESC, samples DESC""",
    "samples": """
        SELECT run, phase, step, rank, row, loss, text, target FROM samples
        ORDER BY row_number() OVER (PARTITION BY run, phase ORDER BY coalesce(text, target) IS NULL, loss DESC), run""",
    "layers": """
        SELECT run, name, shape, max(dtype) AS dtype, max(trainable) AS trainable,
            max(grad_norm) AS largest_grad_norm, max(moved) AS moved
        FROM tensors WHERE phase != 'eval' GROUP BY run, name ORDER BY run, max(trainable) DESC, min(rowid)""",
    "stages": "SELECT run, stage, rows_in, rows_out, file, line, details FROM stages WHERE rank = 0",
    "calls": "SELECT * FROM calls WHERE file IS NOT NULL",
    "probes": f"""
        SELECT run, step, rank, probe, moved, noise, module,
            (SELECT json_group_object(key, value) FROM json_each(details) WHERE length(value) < {LONGEST_DETAIL})
            AS details
        FROM probes""",
    "settings": "SELECT * FROM settings ORDER BY run, is_default IS NOT 0, is_default IS 1, name",
    "curves": f"""
        SELECT run, min(step) AS from_step, max(step) AS to_step, avg(loss) AS loss, max(loss) AS highest_loss,
            avg(eval_loss) AS eval_loss, avg(grad_norm) AS grad_norm, avg(learning_rate) AS learning_rate
        FROM (SELECT *, ntile({CURVE_POINTS}) OVER (PARTITION BY run ORDER BY step) AS part FROM steps)
        GROUP BY run, part""",
    "findings": "SELECT run, severity, detector, step, message, fix FROM findings",
    "runs": "SELECT * FROM runs",
}


def answer_text(answer: Answer) -> str:
    if not answer.rows:
        return "No rows."
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in answer.columns:
        table.add_column(Text(cell(name)), no_wrap=True)
    for row in answer.rows:
        table.add_row(*(Text(cell(value)) for value in row))
    printed = io.StringIO()
    Console(file=printed, width=_UNLIMITED_WIDTH, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in printed.getvalue().splitlines())


def cell(value: Any, longest: int = LONGEST_CELL) -> str:
    """Long text keeps both ends, where special tokens go wrong."""
    text = "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    if len(text) > longest:
        text = f"{text[: longest // 2]} [...] {text[-longest // 2 :]}"
    return plain(text)
