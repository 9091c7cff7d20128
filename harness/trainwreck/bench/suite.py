"""One run of the bench: train what is not yet trained, then score all of it from disk."""

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial

from trainwreck.bench import machine
from trainwreck.bench.case import Case
from trainwreck.bench.collect import collect_case
from trainwreck.bench.folder import RUNS
from trainwreck.bench.job import MAY_DOWNLOAD, Job
from trainwreck.bench.plan import Request, is_done, plan_case
from trainwreck.bench.processes import side_by_side
from trainwreck.bench.results import Environment, Results
from trainwreck.bench.scoring import assembled
from trainwreck.bench.server import Tell, serve
from trainwreck.bench.sources import library_imports

WORTH_A_POOL = 100  # runs to score
# glibc otherwise maps and unmaps each large tensor, and the page faults cost more than the arithmetic.
_ALLOCATOR = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1000000000"


def run_suite(cases: Sequence[Case], request: Request, tell: Tell) -> Results:
    """The caller holds the output folder. `tell` is given a line of progress at a time."""
    started = time.monotonic()
    plans = [plan_case(case, request) for case in cases]
    runnable = [plan for plan in plans if not plan.skipped]
    left = {
        plan.preparation: [job for job in plan.arms if not (request.resume and is_done(job))]
        for plan in runnable
    }
    left = {preparation: arms for preparation, arms in left.items() if arms or not is_done(preparation)}
    to_train = sum(map(len, left.values()))
    reused = sum(len(plan.arms) for plan in runnable) - to_train
    tell(f"Runs to train: {to_train}" + (f"; kept from before: {reused}" if reused else ""))
    peak = run_jobs(left, library_imports(job.script.parent for job in left), request, tell)

    tell("Scoring the recordings")
    slots = request.jobs if to_train + reused >= WORTH_A_POOL else 1
    scored = list(side_by_side(partial(collect_case, request=request), plans, slots))
    environment = Environment(
        command=request.command,
        date=machine.today(),
        device=request.device,
        hardware=machine.hardware(request.device),
        system=machine.system(),
        versions=machine.versions(),
        seconds=round(time.monotonic() - started, 1),
        peak_memory_mb=round(max(peak, machine.memory_in_use()) / 1e6),
        jobs=request.jobs,
        reused_runs=reused,
        shard=request.shard,
    )
    return assembled(environment, scored)


def run_jobs(jobs: Mapping[Job, Sequence[Job]], imports: Sequence[str], request: Request, tell: Tell) -> int:
    """Runs each job, and if it ends well, those that it is mapped to. Returns the peak memory in bytes."""
    if not jobs:
        return 0
    offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    online = offline.upper() not in ("1", "ON", "YES", "TRUE")
    settings = {"GLIBC_TUNABLES": _ALLOCATOR, "HF_HUB_OFFLINE": "1", MAY_DOWNLOAD: "1" if online else ""}
    if request.device == "cuda":
        # bitsandbytes opens CUDA as it is imported, and a process forked after that cannot use it.
        imports, gpus = [], machine.allowed_gpus()
    else:
        settings["CUDA_VISIBLE_DEVICES"], gpus = "", []
    log = request.out / RUNS / "_server.log"
    return serve("trainwreck.bench.pool:run_all", (jobs, request.jobs, imports, gpus), settings, log, tell)
