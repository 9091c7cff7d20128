"""Trains each arm again under each tool that attaches to a run, and once with nothing attached."""

import inspect
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trainwreck.bench.case import Case
from trainwreck.bench.folder import run_folder
from trainwreck.bench.job import Job, read_receipt
from trainwreck.bench.peers.message_log import read_message_log
from trainwreck.bench.peers.registry import PLAIN, file_of, installed_version
from trainwreck.bench.peers.tool import Tool
from trainwreck.bench.plan import Plan, Request, plan_case
from trainwreck.bench.server import Tell
from trainwreck.bench.sources import fingerprint, library_imports
from trainwreck.bench.suite import run_jobs

REFERENCE_SEED = 1000  # beyond those that can be scored
COSTLY_TIME_FACTOR = 10


def train_under_tools(
    cases: Sequence[Case], tools: Mapping[str, Tool], costly: Collection[str], request: Request, tell: Tell
) -> None:
    """`costly` are the ids of the cases on which the costly tools run too."""
    live = {name: tool for name, tool in tools.items() if tool.trains and installed_version(tool) is not None}
    jobs = [job for case in cases for job in _jobs(plan_case(case, request), live, costly, request.out)]
    left = [job for job in jobs if not (request.resume and _is_done(job))]
    tell(f"Runs to train under other tools: {len(left)}")
    for job in left:
        if job.reference:
            shutil.rmtree(job.reference.folder, ignore_errors=True)
    imports = library_imports(case.folder for case in cases)
    imports += [name for tool in live.values() for name in tool.imports]
    run_jobs(dict.fromkeys(left, ()), imports, request, tell)


def _jobs(plan: Plan, tools: Mapping[str, Tool], costly: Collection[str], out: Path) -> Iterator[Job]:
    case = plan.case
    for arm in plan.arms:
        if arm.arm != case.healthy_arm and case.is_gone:
            continue
        if tools and arm.arm == case.healthy_arm:
            yield _under(PLAIN, arm, out)
        for name, tool in tools.items():
            if (tool.costly and case.id not in costly) or (tool.overrides("launch") and arm.ranks > 1):
                continue
            adapter = Path(inspect.getfile(type(tool)))
            job = replace(
                _under(name, arm, out),
                fingerprint=fingerprint([adapter], arm.fingerprint, installed_version(tool)),
                time_limit=arm.time_limit * (COSTLY_TIME_FACTOR if tool.costly else 1),
            )
            if tool.overrides("launch"):
                sound = replace(arm, arm=case.healthy_arm, seed=REFERENCE_SEED)
                job = replace(job, reference=_under(name, sound, out))
            yield job


def _under(tool: str, job: Job, out: Path) -> Job:
    folder = run_folder(out, job.case, str(job.arm), job.seed, tool)
    return replace(job, tool=tool, tool_file=file_of(tool), is_checked=False, folder=folder)


def _is_done(job: Job) -> bool:
    receipt = read_receipt(job.folder)
    if receipt is None or receipt.fingerprint != job.fingerprint:
        return False
    return not receipt.error or any(message.role != "alarm" for message in read_message_log(job.folder))
