"""Trains each set-up once under the recorder, and compares the pairs."""

from collections.abc import Sequence
from pathlib import Path

from trainwreck.bench.folder import RUNS
from trainwreck.bench.job import Job, read_receipt
from trainwreck.bench.pairs.catalogue import LIBRARIES, RANK_GAP, RANKS, REPLICAS, UNSUPPORTED, Pair
from trainwreck.bench.pairs.results import PairResult
from trainwreck.bench.plan import Request
from trainwreck.bench.server import Tell
from trainwreck.bench.suite import run_jobs
from trainwreck.compare.comparison import compare_runs
from trainwreck.errors import InputError
from trainwreck.run.recording import read_recording

SCRIPT = Path(__file__).with_name("train.py")
_IMPORTS = {
    "transformers": ["torch", "datasets", "transformers:Trainer", "transformers:LlamaForCausalLM"],
    "trl": ["trl:SFTTrainer", "trl:DPOTrainer", "trl:RewardTrainer"],
}


def run_pairs(pairs: Sequence[Pair], request: Request, tell: Tell) -> list[PairResult]:
    """The caller holds the output folder."""
    jobs = {setup: _job(setup, request) for pair in pairs for setup in pair.setups}
    libraries = dict.fromkeys(["transformers", *(LIBRARIES[pair.trainer] for pair in pairs)])
    imports = [name for library in libraries for name in _IMPORTS[library]]
    run_jobs(dict.fromkeys(jobs.values(), ()), imports, request, tell)
    return [_judged(pair, *(jobs[setup] for setup in pair.setups)) for pair in pairs]


def _job(setup: str, request: Request) -> Job:
    folder = request.out.absolute() / RUNS / setup
    ranks = RANKS.get(folder.name, 1)
    return Job("pairs", SCRIPT, folder, "cpu", request.time_limit, fingerprint="", arm=setup, ranks=ranks)


def _judged(pair: Pair, reference: Job, variant: Job) -> PairResult:
    for job in (reference, variant):
        if (lack := job.output / UNSUPPORTED).exists():
            return PairResult(id=pair.id, verdict="skipped", detail=lack.read_text(encoding="utf-8"))
        if (receipt := read_receipt(job.folder)) and receipt.error:
            log = Path(RUNS, str(job.arm), job.log.name).as_posix()
            return PairResult(id=pair.id, verdict="error", detail=f"{job.arm} {receipt.error}. See {log}.")
    if pair.variant == REPLICAS:
        gap = float((variant.output / RANK_GAP).read_text(encoding="utf-8"))
        detail = f"The two ranks end with weights that differ by up to {gap:.2g}."
        return PairResult(id=pair.id, verdict="differs" if gap else "same", detail=detail if gap else None)
    old, new = read_recording(reference.recording), read_recording(variant.recording)
    try:
        found = compare_runs(old, new)[0]
    except InputError as error:
        return PairResult(id=pair.id, verdict="error", detail=str(error))
    if first := found.first:
        return PairResult(
            id=pair.id, verdict="differs", step=first.step, stage=first.stage, detail=first.message
        )
    if found.verdict == "differs" or old[-1].last_step != new[-1].last_step:
        return PairResult(id=pair.id, verdict="differs", detail="\n".join(found.notes))
    return PairResult(id=pair.id, verdict="same")
