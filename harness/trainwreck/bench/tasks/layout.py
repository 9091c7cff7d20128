"""Writes one task in Harbor's layout."""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from trainwreck.bench.case import Case
from trainwreck.bench.sources import KIT, training_files
from trainwreck.bench.tasks.spec import CASE_SCRIPT, PROJECT, TESTS, TIME_LIMIT, VERDICT, WEIGHTS, Spec
from trainwreck.bench.tasks.submission import is_weights, own_files
from trainwreck.errors import InputError

SOLUTION, OTHER_FIXES, ATTEMPTS = "solution/files", "solution/other-fixes", "solution/attempts"
_PACKAGE = KIT.parent
_VERIFIER = [
    "errors.py",
    "bench/processes.py",
    *(f"bench/tasks/{name}.py" for name in ("forking", "grading", "spec", "step_counter", "submission")),
]
_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_RENDERED = {
    "instruction.md": "instruction.md",
    "task.toml": "task.toml",
    f"{PROJECT}/README.md": "README.md",
    "environment/Dockerfile": "Dockerfile",
    "environment/requirements.txt": "requirements.txt",
    "solution/solve.sh": "solve.sh",
    f"{TESTS}/Dockerfile": "Dockerfile",
    f"{TESTS}/requirements.txt": "requirements.txt",
    f"{TESTS}/test.sh": "test.sh",
}


def task_name(spec: Spec) -> str:
    """It says nothing of the case, and twins' names are unrelated."""
    return "task-" + hashlib.sha256(f"{spec.case} {spec.mode} {spec.healthy}".encode()).hexdigest()[:8]


def write_task(folder: Path, case: Case, spec: Spec, project: Path, edits: Mapping[str, Path]) -> None:
    """`edits` holds the project as each other arm has it, by the folder that is to hold what differs."""
    shutil.copytree(project, folder / PROJECT)
    for place, edited in edits.items():
        _copy_changes(project, edited, folder / place, case)
    for file in filter(is_weights, project.rglob("*")):
        _copy(file, folder / TESTS / WEIGHTS / file.relative_to(project))
    _copy_verifier(case, folder / TESTS)
    spec.write(folder / TESTS)

    facts = {"task": case.task, "spec": spec, "name": folder.name, "seconds": TIME_LIMIT, "verdict": VERDICT}
    for name, template in _RENDERED.items():
        text = _TEMPLATES.get_template(f"{template}.jinja").render(facts, is_verifier=name.startswith(TESTS))
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
        (folder / name).chmod(0o755 if name.endswith(".sh") else 0o644)


def _copy_changes(project: Path, edited: Path, changes: Path, case: Case) -> None:
    for file in sorted(path for path in project.rglob("*") if path.is_file()):
        other = edited / file.relative_to(project)
        if not other.is_file() or (is_weights(file) and other.read_bytes() != file.read_bytes()):
            raise InputError(
                f"{case.id}: the arm {edited.name} removes or rewrites {file.relative_to(project)}. "
                "A repair may only add and edit files, and no weights."
            )
    for name in own_files(edited):
        if not (project / name).is_file() or (project / name).read_bytes() != (edited / name).read_bytes():
            _copy(edited / name, changes / name)


def _copy_verifier(case: Case, tests: Path) -> None:
    """trainwreck is on no package index, so the verifier's image gets the few modules that it needs."""
    _copy(case.script, tests / CASE_SCRIPT)
    of_the_kit = [file.relative_to(_PACKAGE) for file in training_files(case.folder) if file.parent == KIT]
    for name in (*map(Path, _VERIFIER), *of_the_kit):
        _copy(_PACKAGE / name, tests / _PACKAGE.name / name)
        for package in name.parents:
            (tests / _PACKAGE.name / package / "__init__.py").touch()


def _copy(file: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, to)
