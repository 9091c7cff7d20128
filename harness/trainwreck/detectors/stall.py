"""**What it checks.** The training loop never stands still: with no step, no forward pass and the same Python stack on
every rank. That is a stall after 20 seconds, or after ten usual steps or twice the longest so far, if that is more. It
takes 5 minutes where the process is using the CPU, and 30 where it is evaluating, saving, generating or compiling.

**Why it hurts.** One rank that hangs makes all the others wait in their next collective. The job holds its GPUs until a
timeout or the scheduler ends it, and the error then comes from a rank that did nothing wrong. Under NCCL such a rank
waits at some later line, so the one that is behind is told by the number of collectives that each has begun. Where
nothing tells the ranks apart, none is named.

**Known false alarms.** A loop that waits on purpose, for a server or for more data. Other work is known by
`model.eval()`, by `torch.no_grad()` and by the names of the functions that do it, such as `evaluate` and
`save_checkpoint`. It is always a warning, so it never stops a run.

**Fix.** Read the line where the rank that is behind waits. Every rank must call the same collectives in the same order
and take the same number of steps. If it waits for data, try `num_workers=0` to see what a worker is doing.
"""

from dataclasses import asdict

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.pauses import (
    IDLE_BYTES_PER_SECOND,
    Standstill,
    at_other_work,
    in_debugger,
    is_idle,
    standstills,
)
from trainwreck.run.records.pauses import Pause

IDLE_SECONDS = 20
USUAL_STEPS = 10
UNCERTAIN_SECONDS = 60  # before a step has been timed, or where a rank is silent
BUSY_SECONDS = 300  # a rank that waits for a GPU keeps a core busy, and so does one long operation
OTHER_WORK_SECONDS = 1800
OTHERS_STILL_SECONDS = 10


@detector(Pause, needs_step=False, needs_recording=True)
def check(run: RunView) -> Fault | None:
    stalls = [one for one in standstills(run) if one and _is_stall(one, "ranks" in run.blind_spots)]
    if not stalls:
        if not run.last_step:
            raise NotApplicable("The run took no step.")
        return None
    stall = stalls[-1]
    shown = stall.shown
    last = [one for one in run.events_of(Pause) if (one.rank, one.step) == (shown.rank, shown.step)][-1]
    usual = f", where a step takes {shown.usual_step_seconds:.2g} s" if shown.usual_step_seconds else ""
    lasted = f"stood still for {last.seconds:,.0f} s at step {shown.step:,}{usual}"
    first = f"Training {lasted}, and then went on." if last.over else f"Training has {lasted}."
    if stall.several_ranks and stall.behind is not None:
        first += f" Rank {stall.behind} is behind."
    fix = "See what that line waits for. If it is a DataLoader, try num_workers=0."
    if stall.several_ranks:
        fix = "See what the rank that is behind waits for. All ranks must call the same collectives, in the same order."
    evidence = {"seconds": last.seconds, "went_on": last.over, "stack": [asdict(f) for f in shown.stack]}
    message = lines(first, *stall.lines())
    return Fault("warning", message, fix, shown.step, evidence, rank=stall.behind, location=stall.location)


def _is_stall(standstill: Standstill, ranks_are_missing: bool) -> bool:
    pauses, held_up = standstill.pauses, standstill.held_up
    if not any(pause.in_loop for pause in pauses):
        return False
    for pause in pauses:
        is_writing = pause.bytes_per_second >= IDLE_BYTES_PER_SECOND and at_other_work(pause)
        if pause.still_seconds < OTHERS_STILL_SECONDS or is_writing or in_debugger(pause):
            return False
    shown = standstill.shown
    timed = shown.usual_step_seconds is not None
    # Where every rank that we see may be in a collective, one that we do not see may be evaluating.
    if any(map(at_other_work, held_up)) or (ranks_are_missing and standstill.may_all_wait):
        patience = OTHER_WORK_SECONDS
    elif not is_idle(shown):
        patience = BUSY_SECONDS if timed else OTHER_WORK_SECONDS
    else:
        patience = IDLE_SECONDS if timed and (held_up or not standstill.silent) else UNCERTAIN_SECONDS
    own_pace = max(USUAL_STEPS * (shown.usual_step_seconds or 0), 2 * shown.longest_step_seconds)
    return shown.still_seconds >= max(patience, own_pace)
