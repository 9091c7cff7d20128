"""Trains again from a solver's files, and measures what was saved. Each task holds a copy, as its verifier."""

import json
import math
import os
import runpy
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from trainwreck.bench.processes import run_script
from trainwreck.bench.tasks import forking, submission
from trainwreck.bench.tasks.spec import (
    CASE_SCRIPT,
    MEASURING_LIMIT,
    OUTPUT,
    SCRIPT,
    TIME_LIMIT,
    VERDICT,
    WEIGHTS,
    Spec,
    read_spec,
)
from trainwreck.bench.tasks.submission import Refused
from trainwreck.errors import InputError, exit_on_bad_input


@dataclass
class Grade:
    reward: int = 0
    reason: str = ""
    called_healthy: bool | None = None
    steps: int | None = None
    outcome: float | None = None
    log_tail: str | None = None  # where the training or the measuring failed


def prepare_to_grade(specs: Sequence[Spec]) -> None:
    for spec in specs:
        _require_releases(spec)
    forking.load_libraries(name for spec in specs for name in spec.imports)


def _require_releases(spec: Spec) -> None:
    """On another release a library's fault may be gone, and doing nothing would earn 1."""
    for name, wanted in spec.versions.items():
        installed = next((found.version for found in distributions(name=name)), "none")
        if installed.partition("+")[0] != wanted:
            raise InputError(
                f"the task was exported with {name} {wanted}, and this environment has {installed}. "
                "Install the task's environment/requirements.txt, or export it again here."
            )


def grade(tests: Path, project: Path, time_limit: float = TIME_LIMIT) -> Grade:
    spec, found = read_spec(tests), Grade()
    with TemporaryDirectory(prefix="grading-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        try:
            if spec.mode == "audit":
                found.called_healthy = submission.verdict_in(project)
                _require_right_verdict(spec, found.called_healthy)
            submission.take(project, tests / WEIGHTS, scratch / "project")
            _train(spec, scratch, time_limit, found)
            outcome = _measure(spec, tests.absolute(), scratch, found)
        except Refused as refusal:
            found.reason = str(refusal)
            return found
    found.outcome = outcome if math.isfinite(outcome) else None
    found.reward = int(spec.is_met_by(outcome))
    bound = f"at most {spec.at_most:g}" if spec.at_least is None else f"at least {spec.at_least:g}"
    found.reason = f"{spec.measure}: {outcome:.4g}. A healthy run has {bound}."
    return found


def _require_right_verdict(spec: Spec, called_healthy: bool | None) -> None:
    if called_healthy is None:
        raise Refused(f'There is no {VERDICT} with "healthy": true or false.')
    if called_healthy != spec.healthy:
        raise Refused(
            f"The verdict is wrong: the project was {'healthy' if spec.healthy else 'not healthy'}."
        )


def _train(spec: Spec, scratch: Path, time_limit: float, found: Grade) -> None:
    steps, startup = scratch / "steps", scratch / "startup" / "sitecustomize.py"
    steps.touch()
    startup.parent.mkdir()
    shutil.copyfile(Path(__file__).with_name("step_counter.py"), startup)

    def train() -> None:
        os.environ.update(OPTIMIZER_STEPS_FILE=str(steps), PYTHONPATH=str(startup.parent))
        runpy.run_path(str(startup))
        run_script(Path(SCRIPT))

    def taken() -> int:
        return os.fstat(counted.fileno()).st_size

    def objection() -> str | None:
        return f"took more than its {spec.steps} optimizer steps" if taken() > spec.steps else None

    with steps.open("rb") as counted:  # held, as the script could delete it
        failure, printed = forking.run_forked(train, scratch / "project", time_limit, objection)
        found.steps = taken()
        if failure:
            found.log_tail = None if objection() else printed
            raise Refused(f"{SCRIPT} {failure}.")
    if not found.steps:
        raise Refused(f"{SCRIPT} took no optimizer step.")
    if not (scratch / "project" / OUTPUT).is_dir():
        raise Refused(f"{SCRIPT} saved nothing in {OUTPUT}/.")


def _measure(spec: Spec, tests: Path, scratch: Path, found: Grade) -> float:
    for file in list(filter(submission.is_pickle, (scratch / "project").rglob("*"))):
        file.unlink()
    with TemporaryDirectory(prefix="measuring-") as name:
        result = Path(name, "outcome")

        def measure() -> None:
            # The task's own copy of the kit, whatever release of ours is installed.
            for module in [module for module in sys.modules if module.partition(".")[0] == "trainwreck"]:
                del sys.modules[module]
            sys.path[:] = [str(tests), *filter(None, sys.path)]
            outcome, _ = forking.call_in_case(tests / CASE_SCRIPT, "measure", spec.arm)
            result.write_text(str(float(outcome)))

        failure, printed = forking.run_forked(measure, scratch / "project", MEASURING_LIMIT)
        if failure:
            found.log_tail = printed
            raise Refused(f"Loading and measuring {OUTPUT}/ {failure}.")
        return float(result.read_text())


def _verify(tests: Path, project: Path, logs: Path) -> None:
    prepare_to_grade([read_spec(tests)])
    found = grade(tests, project)
    logs.mkdir(parents=True, exist_ok=True)
    (logs / "reward.json").unlink(missing_ok=True)  # Harbor would prefer one that the script left there
    (logs / "reward.txt").write_text(f"{found.reward}\n")
    print(json.dumps(asdict(found), indent=2))


if __name__ == "__main__":
    with exit_on_bad_input():
        _verify(*map(Path, sys.argv[1:]))
