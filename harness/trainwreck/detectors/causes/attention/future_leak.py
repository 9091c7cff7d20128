"""**What it checks.** A model that is trained to predict the next token cannot read it. The recorder changes the
later tokens of one sequence, runs the model again, and sees whether the earlier outputs move by more than
they do in a repeat, or in an unchanged copy in the same batch. A prompt that is not in the loss may be read in
both directions.

**Why it hurts.** The model copies its targets from the input. The loss falls far and fast, on held-out text too,
and generation, which has no future to read, gives nonsense.

**Known false alarms.** Routing in which experts choose their tokens, and other layers that pool over the whole
sequence, where you accept that leak. A faint leak in half precision is taken for rounding, and missed.

**Fix.** Give every attention layer a causal mask. For a BERT-like model with a language modelling head, set
`is_decoder=True`. A 4D `attention_mask` replaces the causal mask, so it must be causal itself.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.leaks import first_leak, probes_of
from trainwreck.run.measurements.probes import AttentionLeak


@detector(AttentionLeak, at="forward", replaced="forward|attention|mask")
def check(run: RunView) -> Fault | None:
    probes = [probe for probe in probes_of(run, "future") if probe.predicts_next]
    if not probes:
        raise NotApplicable("No decoder that predicts the next token was probed.")
    probe = first_leak(probes)
    if probe is None:
        return None
    message = lines(
        "The model can read the tokens that it is trained to predict.",
        "Changing some tokens of a sequence moved the outputs at earlier positions.",
    )
    fix = "Make the attention causal: is_causal=True, is_decoder=True in the config, or a triangular attention mask."
    return Fault("error", message, fix, probe.step, probe.measurements(), rank=probe.rank)
