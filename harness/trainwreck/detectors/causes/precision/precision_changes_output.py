"""**What it checks.** In a float16 or bfloat16 run, the model's output is close to what the same weights give with
float32 arithmetic. The recorder runs one sample both ways, at the first step, at step 128 and then ever more seldom.
A difference of 10% gets a note and one of 30% a warning, with the first module whose output differs.

**Why it hurts.** bfloat16 holds whole numbers exactly only up to 256, and float16 up to 2,048. Positions, time steps,
prices, or the difference of two large activations lose their meaning, with no NaN to show it.

**Known false alarms.** A small mixture of experts whose router is undecided. Quantized models are not checked.

**Fix.** Compute that module in float32, inside `torch.autocast(device_type, enabled=False)`, or train in float32.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.run.measurements.agreement import PrecisionProbe

NOTE_ERROR, WARNING_ERROR = 0.1, 0.3


@detector(PrecisionProbe, at="model, forward", follows=("precision",))
def check(run: RunView) -> Fault | None:
    probes = run.require(PrecisionProbe, "No forward pass in float16 or bfloat16 was seen.")
    probe = max(probes, key=lambda probe: min(probe.error, WARNING_ERROR))
    if probe.error < NOTE_ERROR:
        return None
    where = f"{probe.module} ({probe.module_class})" if probe.module else "the model's own forward method"
    message = lines(
        f"In {probe.dtype}, the output is {probe.error:.0%} away from what the same weights give in float32.",
        f"The difference first shows in {where}.",
    )
    fix = f"Compute {probe.module or 'that part'} in float32, or train in float32 with no autocast."
    return Fault(
        "warning" if probe.error >= WARNING_ERROR else "note",
        message,
        fix,
        probe.step,
        probe.measurements(),
        setting="dtype",
    )
