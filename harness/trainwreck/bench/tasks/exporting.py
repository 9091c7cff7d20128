"""Turns cases into a folder of tasks."""

import filecmp
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel, TypeAdapter

from trainwreck.bench.case import BROKEN, FIXED, Case, Declaration
from trainwreck.bench.plan import PREPARE_TIME_LIMIT
from trainwreck.bench.processes import side_by_side
from trainwreck.bench.releases import unmet
from trainwreck.bench.sources import imported_late, library_imports, revision
from trainwreck.bench.tasks import forking, layout
from trainwreck.bench.tasks.script import user_files
from trainwreck.bench.tasks.spec import Mode, Spec
from trainwreck.errors import InputError

INDEX = "index.json"
_PINNED = ("accelerate", "datasets", "numpy", "peft", "pillow", "tokenizers", "torch", "transformers", "trl")


class Entry(BaseModel):
    task: str
    case: str
    mode: Mode
    healthy: bool
    twin: str | None
    lies_in: str | None


def why_no_task(case: Case) -> str | None:
    if not case.task:
        return "its case.toml has no [task]"
    if lacking := unmet(case.declared.needs):
        return f"it needs {'; '.join(lacking)}"
    return "the installed libraries hold upstream's fix" if case.is_gone else None


def read_index(out: Path) -> list[Entry]:
    try:
        return TypeAdapter(list[Entry]).validate_json((out / INDEX).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{out / INDEX} is not an index that `trainwreck export` wrote") from error


def export(cases: Sequence[Case], out: Path, jobs: int, tell: Callable[[str], None]) -> list[Entry]:
    """Adds to what `out` holds, and replaces nothing."""
    earlier = read_index(out) if (out / INDEX).exists() else []
    try:
        out.mkdir(parents=True, exist_ok=True)
        staging = TemporaryDirectory(prefix=".exporting-", dir=out.absolute())
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from error
    with staging as name:
        forking.load_libraries(library_imports(case.folder for case in cases))
        entries = []
        for written in side_by_side(partial(_write_tasks, Path(name)), cases, jobs):
            tell(f"{written[0].case}: {', '.join(entry.task for entry in written)}")
            entries += written
        for entry in entries:
            if (out / entry.task).exists() and not _is_same(out / entry.task, Path(name, entry.task)):
                raise InputError(
                    f"{out / entry.task} is there already, with other files; choose another --out"
                )
        for entry in entries:
            if not (out / entry.task).exists():
                Path(name, entry.task).rename(out / entry.task)
    by_name = {entry.task: entry.model_dump() for entry in (*earlier, *entries)}
    (out / INDEX).write_text(json.dumps(list(by_name.values()), indent=2) + "\n", encoding="utf-8")
    return entries


def _write_tasks(staging: Path, case: Case) -> list[Entry]:
    assert case.task
    twin, arms = case.task.twin, case.arms(attempts=True)
    scripts = {arm: user_files(case, arm) for arm in arms}
    if twin and scripts[twin] != scripts[BROKEN]:
        raise InputError(f"{case.id}: the twin {twin} must have the same script as {BROKEN}")
    projects = {
        arm: _write_project(case, arm, scripts[arm], staging / "projects" / case.id / arm) for arm in arms
    }
    edits = {layout.SOLUTION: projects[FIXED]}
    for arm in set(arms) - {BROKEN, FIXED, twin}:
        place = layout.OTHER_FIXES if case.should_meet_bound(arm) else layout.ATTEMPTS
        edits[f"{place}/{arm}"] = projects[arm]

    complaint = _complaint(case)
    specs = [complaint]
    if twin:
        specs += [replace(complaint, mode="audit"), replace(complaint, mode="audit", healthy=True, arm=twin)]
    entries = []
    for spec in specs:
        name = layout.task_name(spec)
        layout.write_task(staging / name, case, spec, projects[spec.arm], {} if spec.healthy else edits)
        others = [layout.task_name(one) for one in specs if one is not spec and one.mode == spec.mode]
        facts = {"case": case.id, "mode": spec.mode, "healthy": spec.healthy, "lies_in": spec.lies_in}
        entries.append(Entry.model_validate(facts | {"task": name, "twin": next(iter(others), None)}))
    return entries


def _write_project(case: Case, arm: str, files: dict[str, str], folder: Path) -> Path:
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    write = partial(forking.call_in_case, case.script, "write_project", arm)
    failure, printed = forking.run_forked(write, folder, PREPARE_TIME_LIMIT)
    if failure:
        raise InputError(f"{case.id}: write_project {failure} for the arm {arm}:\n{printed}")
    return folder


def _complaint(case: Case) -> Spec:
    assert case.task and isinstance(case.declared, Declaration)
    libraries = {"torch", *case.declared.libraries}
    libraries |= {"accelerate"} if "transformers" in libraries else set()
    late = [name for name in imported_late(libraries) if "trainwreck" not in name]
    pinned = sorted({*_PINNED, *libraries})
    return Spec(
        case=case.id,
        revision=revision(case),
        lies_in=case.declared.lies_in,
        mode="complaint",
        healthy=False,
        arm=BROKEN,
        steps=case.task.steps,
        measure=case.declared.outcome.measure,
        at_least=case.bound.at_least,
        at_most=case.bound.at_most,
        versions={
            name: found.version.partition("+")[0] for name in pinned for found in distributions(name=name)
        },
        imports=[*library_imports([case.folder]), *late],
    )


def _is_same(one: Path, other: Path) -> bool:
    files = [
        sorted(file.relative_to(top) for file in top.rglob("*") if file.is_file()) for top in (one, other)
    ]
    return files[0] == files[1] and all(
        filecmp.cmp(one / name, other / name, shallow=False) for name in files[0]
    )
