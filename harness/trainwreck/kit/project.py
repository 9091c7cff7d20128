"""Runs a case that is written as a user's project, which `trainwreck export` can turn into a task.

Such a script has three functions, and each runs in the project's folder. `write_project` writes the data and the base
model, `train` is what the user wrote, and `measure` judges what it saved.
"""

import contextlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainwreck.kit.as_is import start_as_is
from trainwreck.kit.script import Arguments, start, write_outcome

BASE_MODEL, OUTPUT = "base_model", "output"
Figures = dict[str, float]
Trained = tuple[list[dict[str, Any]], Figures]  # the log is in the shape of Trainer's `state.log_history`
Measured = tuple[float, Figures]


def run_project(
    script: str,
    write_project: Callable[[Arguments], None],
    train: Callable[[Arguments], Trained],
    measure: Callable[[Arguments], Measured],
    prepare: Callable[[], object] = lambda: None,
    as_is: bool = False,
) -> None:
    """`as_is` refuses --model and --data."""
    given = (start_as_is if as_is else start)(script, prepare)
    args = replace(given, out=given.out.absolute(), model=_located(given.model), data=_located(given.data))

    import datasets
    from transformers import set_seed

    folders = (args.out / f"project-{number}" for number in itertools.count(1))
    project = next(folder for folder in folders if not folder.exists())
    project.mkdir()
    datasets.config.HF_DATASETS_CACHE = project / ".cache"  # or each run would leave its rows in the user's
    with contextlib.chdir(project):
        write_project(args)
        set_seed(args.seed)
        log, of_training = train(args)
        set_seed(args.seed)
        outcome, of_the_model = measure(args)
    write_outcome(args.out, outcome, log, of_training | of_the_model)


def write_rows(file: str, rows: Iterable[Mapping[str, Any]]) -> None:
    """As JSON Lines."""
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(dict(row), ensure_ascii=False) + "\n" for row in rows)
    Path(file).write_text("".join(lines), encoding="utf-8")


def copy_base_model(folder: Path) -> None:
    shutil.copytree(folder, BASE_MODEL)


def save_base_model(*parts: Any) -> None:
    """A model, and its tokenizer or processor."""
    for part in parts:
        part.save_pretrained(BASE_MODEL)


def edit_json(file: str, **values: Any) -> None:
    document = json.loads(Path(file).read_text(encoding="utf-8")) | values
    Path(file).write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _located(name: str | None) -> str | None:
    """A name on the Hub stays as it is."""
    return str(path.absolute()) if name and (path := Path(name).expanduser()).exists() else name
