"""The views, each a query that a user could have written, and how an answer is printed."""

from rich.cells import cell_len

from trainwreck.analysis.tables.database import Answer
from trainwreck.report.table import aligned, cell
from trainwreck.run.records.data import NEXT_DATA_SET

CURVE_POINTS = 20
LONGEST_DETAIL = 60  # longer ones are packed tensors, for the detectors

# Each data set counts its rows from 0.
_IF_OF_ONE_SET = f"""
    CASE WHEN phase != 'train' OR run NOT IN (SELECT run FROM stages WHERE stage = '{NEXT_DATA_SET}')
    THEN row END"""

VIEWS = {
    "data": f"""
        SELECT run, phase, count(*) AS samples,
            nullif(count(DISTINCT {_IF_OF_ONE_SET}
                || CASE phase WHEN 'train' THEN '' ELSE coalesce(text, '') END), 0) AS rows,
            round(avg(length), 1) AS mean_length, max(length) AS longest, sum(supervised = 0) AS without_labels,
            count(text) AS with_text, count(DISTINCT target) AS distinct_targets
        FROM samples GROUP BY run, phase""",
    "targets": f"""
        SELECT run, count(*) AS samples, nullif(count(DISTINCT {_IF_OF_ONE_SET}), 0) AS rows,
            min(row) AS first_row, target
        FROM samples WHERE phase = 'train' AND target IS NOT NULL
        GROUP BY run, target ORDER BY rows DESC, samples DESC""",
    "samples": """
        SELECT run, phase, step, rank, row, loss, text, target FROM samples
        ORDER BY row_number() OVER (PARTITION BY run, phase ORDER BY coalesce(text, target) IS NULL, loss DESC), run""",
    "layers": """
        SELECT run, name, shape, max(dtype) AS dtype, max(trainable) AS trainable,
            max(grad_norm) AS largest_sampled_grad_norm, max(moved) AS moved
        FROM tensors WHERE phase IN ('start', 'step') OR step IS NULL
        GROUP BY run, name ORDER BY run, max(trainable) DESC, min(rowid)""",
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
    lines = aligned([list(map(cell, row)) for row in (answer.columns, *answer.rows)])
    return "\n".join([lines[0], "─" * max(map(cell_len, lines)), *lines[1:]])
