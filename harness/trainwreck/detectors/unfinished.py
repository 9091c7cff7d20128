"""**What it checks.** Every rank of a recorded run reached the end of its training: it was not killed, raised no
exception, and did not exit with an error status from inside its loop.

**Why it hurts.** A process that runs out of memory is often killed with no message, and the batch that did
it is gone with the process. When one rank fails or hangs, the errors come from the others. This finding names the
rank where it began, with its last batch. Where memory is the likely cause, it gives the peak and the limit, on the
host and on each device.

**Known false alarms.** A job that a scheduler ended on purpose. In a copy of its folder, or on a file system with no
locks, a run that is still going looks like one that was killed.

**Fix.** Read the script's own error. If memory ran out, cap the sequence length, drop the rows named, or lower the
batch size. A process that is killed with no message leaves a line in the scheduler's log or in `dmesg`.
"""

import signal
from dataclasses import asdict, replace

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector
from trainwreck.detectors.pauses import Standstill, at_other_work, standstills
from trainwreck.detectors.wording import listed
from trainwreck.run.model import Rank
from trainwreck.run.records.memory import MemoryPeaks, Peak
from trainwreck.run.records.pauses import Pause
from trainwreck.run.records.progress import End

NEARLY_FULL = 0.8  # of the host's limit. The peak is read once a second, so the last of it is missed
_SIGKILL = 9


@detector(End, Pause, MemoryPeaks, needs_step=False)
def check(run: RunView) -> Fault | None:
    endings = {rank.ending.how for rank in run.ranks}
    if not run.ranks or "unrecorded" in endings:
        raise NotChecked("It needs a recording that reaches the end of the run.")
    if "stopped" in endings:  # when one rank is stopped on request, its launcher kills the others
        return None
    failed = [rank for rank in run.ranks if rank.ending.how in ("exception", "unknown")]
    if not failed:
        if status := next((rank.ending.status for rank in run.ranks if rank.ending.status), None):
            raise NotChecked(
                f"The script exited with status {status}, and may not have finished its training."
            )
        if "running" in endings:
            raise NotApplicable("The run is still going.")
        return None
    hang = _last_hang(run)
    if hang and hang.behind == hang.shown.rank and not _raised_on_its_own(run, hang.shown.rank):
        return _hung(run, next(rank for rank in run.ranks if rank.rank == hang.behind), hang)
    return _ended(run, min(failed, key=_blame))


def _blame(rank: Rank) -> tuple[int, int, int]:
    """A rank that is killed makes the others raise, and a rank that raises has the others killed."""
    exception = rank.ending.exception or ""
    order = 3 if exception.endswith("(lost another rank)") else 2 if not exception else 1
    return 0 if exception.endswith("(out of memory)") else order, _last_step(rank), _last_fed(rank) or 0


def _last_hang(run: RunView) -> Standstill | None:
    """The standstill that the run ended in, if any."""
    *_, last = None, *standstills(run)
    if last is None or any(map(at_other_work, last.held_up)):
        return None
    in_loop = any(pause.in_loop for pause in last.pauses)
    behind = max(pause.step for pause in last.pauses) > run.last_step
    is_still = all(pause.still_seconds >= min(pause.seconds / 2, 10) for pause in last.pauses)
    # A lone process may be in one long step. Among ranks, the others show that they were waiting for it.
    others_wait = any(map(last.waits_for_others, last.pauses))
    return last if in_loop and behind and is_still and others_wait and last.held_up else None


def _raised_on_its_own(run: RunView, number: int) -> bool:
    return any(r.rank == number and r.ending.exception not in (None, "KeyboardInterrupt") for r in run.ranks)


def _hung(run: RunView, rank: Rank, hang: Standstill) -> Fault:
    shown = hang.shown
    first = f"{_name(run, rank)} hung at step {shown.step:,}, for at least {shown.seconds:,.0f} s, until the job ended."
    exceptions = {one.ending.exception for one in run.ranks} - {None, "KeyboardInterrupt"}
    return Fault(
        "error" if exceptions else "warning",
        "\n".join([first, *hang.lines()]),
        "See what that line waits for. Errors on the other ranks only follow from it.",
        shown.step,
        {"exception": rank.ending.exception, **(rank.ending.last_batch or {})},
        rank=rank.rank,
        location=hang.location,
    )


def _ended(run: RunView, rank: Rank) -> Fault:
    # Ranks that were killed together are all alike, and none is to blame.
    alike = len(run.ranks) > 1 and not rank.ending.exception and len({_blame(one) for one in run.ranks}) == 1
    who = "Every rank" if alike else _name(run, rank)
    ending, batch, peaks = rank.ending, rank.ending.last_batch, _peaks(run, rank)
    lines = [f"{who} {_how(rank)}, after {len(rank.curve('loss')):,} recorded steps."]
    if batch:
        rows = f", from {listed('row', batch['rows'])}" if batch["rows"] else ""
        shape = " x ".join(map(str, batch["shape"]))
        lines.append(f"Its last batch, for step {batch['step']:,}, had the shape {shape}{rows}.")
    killed_outright = ending.how == "unknown" and ending.status in (None, -_SIGKILL)
    host_was_full = any(p.place == "host" and p.bytes >= NEARLY_FULL * p.limit_bytes for p in peaks)
    ran_out = (ending.exception or "").endswith("(out of memory)") or (killed_outright and host_was_full)
    if ending.out_of_memory_kills:
        lines.append("The kernel killed a process of this job for lack of memory.")
    if ran_out or ending.out_of_memory_kills:
        lines += [f"Peak memory: {', '.join(map(_peak_text, peaks))}."] if peaks else []
        fix = "Memory ran out. Cap the sequence length or lower the batch size."
    elif (ending.exception or "").endswith("(device-side assert)"):
        fix = (
            "A GPU reports an index that is out of range this way. Check this step's token ids against the size "
            "of the embedding, its length against the model's positions, and its labels against the number of "
            "classes. On a CPU, or with CUDA_LAUNCH_BLOCKING=1, the error names the operation."
        )
    elif ending.exception:
        fix = "Read the script's own error."
    else:
        fix = "See what ended it, in the scheduler's log or in dmesg."
    return Fault(
        "warning" if ending.exception in (None, "KeyboardInterrupt") else "error",
        "\n".join(lines),
        fix,
        _last_fed(rank) or run.last_step or None,
        {
            "exception": ending.exception,
            "status": ending.status,
            "peaks": [asdict(peak) for peak in peaks],
            **(batch or {}),
        },
        rank=None if alike else rank.rank,
    )


def _how(rank: Rank) -> str:
    exception, status = rank.ending.exception, rank.ending.status
    if exception and not (exception == "SystemExit" and status):
        return f"ended with {exception}"
    if not status:
        return "was killed, or is still running"
    if exception or status > 0:
        return f"exited with status {status}"
    names = {-number: number.name for number in signal.Signals}
    return f"was killed by {names.get(status, 'a signal')}"


def _peaks(run: RunView, rank: Rank) -> list[Peak]:
    *_, peaks = [], *(event.peaks for event in run.events_of(MemoryPeaks) if event.rank == rank.rank)
    at_death = rank.ending.peak_bytes or 0
    return [
        replace(peak, bytes=max(peak.bytes, at_death)) if peak.place == "host" else peak for peak in peaks
    ]


def _peak_text(peak: Peak) -> str:
    place = "the host" if peak.place == "host" else peak.place
    return f"{peak.bytes / 2**30:.2f} of {peak.limit_bytes / 2**30:.2f} GB on {place}"


def _name(run: RunView, rank: Rank) -> str:
    return f"Rank {rank.rank}" if len(run.ranks) > 1 else "The run"


def _last_step(rank: Rank) -> int:
    return int(rank.curve("loss").steps.max(initial=0))


def _last_fed(rank: Rank) -> int | None:
    return rank.ending.last_batch["step"] if rank.ending.last_batch else None
