"""Loads each task as Harbor does: `python in_harbor.py TASKS`, with Harbor's Python. It starts no container."""

import sys
from pathlib import Path

from harbor.models.task.task import Task
from harbor.models.task.verifier_mode import resolve_verifier_environment_definition


def faults_of(folder: Path) -> list[str]:
    if not Task.is_valid_dir(folder):
        return ["Harbor does not take it for a task"]
    task = Task(folder)
    verifier = resolve_verifier_environment_definition(task.config, task.paths)
    if verifier is None or verifier.directory != task.paths.tests_dir:
        return ["the verifier has no image of its own"]
    environments = {"solver": task.config.environment, "verifier": verifier.config}
    return [
        f"the {who} has a network" for who, one in environments.items() if one.network_mode != "no-network"
    ]


if __name__ == "__main__":
    folders = sorted(Path(sys.argv[1]).glob("task-*"))
    faults = [f"{folder.name}: {fault}" for folder in folders for fault in faults_of(folder)]
    print("\n".join([f"Tasks loaded: {len(folders)}. Faults: {len(faults)}.", *faults]))
    sys.exit(bool(faults) or not folders)
