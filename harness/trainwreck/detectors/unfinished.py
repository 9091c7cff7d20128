"""# unfinished

**What it checks.** Every rank of a recorded run reached the end of its training.

**Why it hurts.** A process that runs out of memory is often killed with no message, and the batch that did
it is gone with the process. The recorder notes each batch before the model gets it, so this finding gives the
last one: its step, its size, its rows and the memory in use.

**Known false alarms.** A run that is still going looks the same as one that was killed. So does a job that a
scheduler ended on purpose, or a notebook that called `trainwreck.watch()` and is still open.

**Fix.** If the last batch is larger than the others, cap the sequence length or drop the rows named. If it is
not, read the script's own error, or the system log for the kernel's out-of-memory killer.
"""

from trainwreck.detectors.base import Detector, Fault, NotChecked
from trainwreck.detectors.wording import listed
from trainwreck.run.events.progress import End
from trainwreck.run.model import Rank, Run


def check(run: Run) -> Fault | None:
    endings = {rank.ending.how for rank in run.ranks}
    if not run.ranks or "unrecorded" in endings:
        raise NotChecked("It needs a recording that reaches the end of the run.")
    # When one rank is stopped on request, its launcher kills the others.
    if "stopped" in endings or endings == {"finished"}:
        return None
    # A rank that is killed makes the others raise, and a rank that raises has the others killed.
    rank = min((rank for rank in run.ranks if rank.ending.how != "finished"), key=_blame)
    exception, batch = rank.ending.exception, rank.ending.last_batch
    who = f"Rank {rank.rank}" if len(run.ranks) > 1 else "The run"
    what = f"ended with {exception}" if exception else "was killed, or is still running"
    lines = [f"{who} {what}, after {len(rank.curve('loss')):,} recorded steps."]
    if batch:
        rows = f", from {listed('row', batch['rows'])}" if batch["rows"] else ""
        memory = ", ".join(
            f"{size / 2**30:.2f} GB on the {place.removesuffix('_bytes')}"
            for place, size in batch["memory"].items()
        )
        shape = " x ".join(map(str, batch["shape"]))
        lines.append(f"Its last batch, for step {batch['step']:,}, had the shape {shape}{rows}.")
        lines.append(f"Memory in use as that batch went in: {memory}.")
    return Fault(
        "warning" if exception in (None, "KeyboardInterrupt") else "error",
        "\n".join(lines),
        "If memory ran out, cap the sequence length or lower the batch size. Otherwise read the script's own error.",
        step=batch["step"] if batch else run.last_step or None,
        rank=rank.rank,
        evidence={"exception": exception, **(batch or {})},
    )


def _blame(rank: Rank) -> tuple[int, int]:
    exception = rank.ending.exception or ""
    lost_a_peer = exception.endswith("(lost another rank)")
    return (2 if lost_a_peer else 0 if exception else 1), int(rank.curve("loss").steps.max(initial=0))


DETECTOR = Detector("unfinished", check, __doc__, needs=(End,))
