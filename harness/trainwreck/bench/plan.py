"""Turns what was asked for into jobs, and tells which of them an earlier run has already done."""

from dataclasses import dataclass
from pathlib import Path

from trainwreck.bench import machine
from trainwreck.bench.case import Case
from trainwreck.bench.folder import RUNS, run_folder
from trainwreck.bench.job import PREPARE, Job, read_receipt
from trainwreck.bench.releases import unmet
from trainwreck.bench.sources import fingerprint, training_files

# Downloads and base models, on a slow line.
PREPARE_TIME_LIMIT = 1800.0


@dataclass(frozen=True)
class Request:
    command: str  # as results name it
    out: Path
    jobs: int
    time_limit: float
    seeds: int = 1
    attempts: bool = False
    device: str = "cpu"
    resume: bool = False
    shard: tuple[int, int] | None = None


@dataclass(frozen=True)
class Plan:
    case: Case
    preparation: Job
    arms: tuple[Job, ...]
    skipped: str | None  # why this machine cannot run the case


def plan_case(case: Case, request: Request) -> Plan:
    home = request.out.absolute() / RUNS / case.id
    device, downloads = request.device, tuple(case.declared.downloads)
    shared = fingerprint(training_files(case.folder), device, downloads, machine.library_versions())
    preparation = Job(
        case.id, case.script, home / PREPARE, device, PREPARE_TIME_LIMIT, shared, downloads=downloads
    )
    arms = tuple(
        Job(
            case.id,
            case.script,
            run_folder(request.out, case.id, arm, seed),
            device,
            request.time_limit,
            fingerprint([], shared, case.ranks(arm)),
            arm,
            seed,
            case.ranks(arm),
            case.gpus(arm),
            is_checked=arm in case.arms(attempts=False),
        )
        for seed in range(request.seeds)
        for arm in case.arms(request.attempts)
    )
    lacking = unmet(case.declared.needs)
    return Plan(case, preparation, arms, f"needs {'; '.join(lacking)}" if lacking else None)


def is_done(job: Job) -> bool:
    """Whether the job's folder holds a sound run of this very script, kit and settings."""
    receipt = read_receipt(job.folder)
    if receipt is None or receipt.error or receipt.fingerprint != job.fingerprint:
        return False
    return job.arm is None or (job.outcome.exists() and job.recording.exists())
