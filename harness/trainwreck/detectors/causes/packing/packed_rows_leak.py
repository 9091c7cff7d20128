"""**What it checks.** Examples that share a sequence cannot read each other. The recorder changes the tokens before
a join, runs the model again, and sees whether the outputs after the join move. Rows count as examples if their
prompts are masked, if the trainer was given conversations or prompts, or if `position_ids` restart at each.
Plain text that is joined into blocks, as in pre-training, passes.

**Why it hurts.** The model learns to lean on neighbours that a served prompt will not have. Where neighbours are
alike, they give the answer away, and the training loss hides it.

**Known false alarms.** Examples that are joined on purpose, to teach a model to learn from its context. Turns of
one chat that each start with BOS, in a format that is not the tokenizer's chat template. Examples that are
joined by hand with no masked prompt look like plain text, and are missed.

**Fix.** Use `packing_strategy="bfd"`. By hand, restart `position_ids` at each row, pass no `attention_mask`, and
set `use_cache=False`.
"""

from trainwreck.detectors.base import PLAIN_RUN, Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.leaks import first_leak, probes_of
from trainwreck.run.measurements.probes import AttentionLeak, JoinedRows


@detector(
    AttentionLeak,
    JoinedRows,
    at="trainer, loader, forward",
    warned="packing|[Pp]adding-free",
    replaced="forward|attention|mask",
)
def check(run: RunView) -> Fault | None:
    probes = probes_of(run, "other-row")
    if not probes:
        joined = run.events_of(JoinedRows)
        if joined and not any(rows.examples or rows.shown_by == "positions" for rows in joined):
            return None
        if joined:
            raise NotChecked("No sequence with several rows was probed.", PLAIN_RUN)
        raise NotApplicable("No sequence was seen to hold several rows.")
    probe = first_leak(probes)
    if probe is None:
        return None
    why, fix = _why(probe)
    message = lines(
        "Packed rows attend to the rows before them: changing one row moved the next row's outputs.", why
    )
    return Fault("warning", message, fix, probe.step, probe.measurements(), rank=probe.rank)


def _why(probe: AttentionLeak) -> tuple[str, str]:
    if probe.shown_by == "trainer":
        return (
            "The trainer's packing marks no boundaries, and EOS does not stop attention.",
            "Set packing_strategy='bfd', or packing=False.",
        )
    if probe.shown_by == "tokens":
        return (
            "Only special tokens mark the boundaries, and they do not stop attention.",
            "Restart position_ids at each row and pass no attention_mask, as DataCollatorWithFlattening does.",
        )
    if probe.has_mask:
        return (
            "position_ids restart at each row, but transformers ignores that in a batch with an attention_mask.",
            "Leave attention_mask out of packed batches, and set use_cache=False.",
        )
    return (
        "position_ids restart at each row, but the model builds no mask from them.",
        "Set use_cache=False. If the rows still leak, use flash attention or a 4D mask, or do not pack.",
    )
