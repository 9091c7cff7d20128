"""The files that decide how a case trains: what they import, and a fingerprint of them."""

import ast
import hashlib
import json
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from trainwreck.bench.case import Case
from trainwreck.bench.syntax import syntax_of

KIT = Path(__file__).resolve().parents[1] / "kit"
TRAINING_LIBRARIES = ("torch", "transformers", "trl", "peft", "datasets", "accelerate", "bitsandbytes")
# Each of these would cost every arm about as much as its training.
_IMPORTED_LATE = {
    # The first, at an optimizer's first step.
    "torch": ("torch._dynamo", "trainwreck.recorder.process.recorder"),
    "transformers": ("transformers:Seq2SeqTrainer",),  # which kit.older edits in every script
    "accelerate": ("deepspeed",),  # where it is installed, to unwrap any model
    "trl": ("trl:SFTTrainer",),  # where a script reaches it as trl.SFTTrainer
    "peft": ("peft.tuners.lora.bnb",),  # and with it bitsandbytes, to make any adapter
}
# A case's bound, causes and page change how it is scored and shown, not how it trains.
_NOT_TRAINING = {"case.toml", "README.md", "arms.svg"}


def training_files(case_folder: Path) -> list[Path]:
    """The case's own files, and each part of the kit that they import, directly or through another part."""
    files = [file for file in _files(case_folder) if file.name not in _NOT_TRAINING]
    for file in files:  # grows as it goes
        for name in _imports(file):
            if part := re.match(r"trainwreck\.kit[.:](\w+)", name):
                module = KIT / f"{part[1]}.py"
                if module.is_file() and module not in files:
                    files.append(module)
    return files


def revision(case: Case) -> str:
    """Changes with what the case trains and how it is scored, and not with its page, wording or comments."""
    arms = {arm: (case.ranks(arm), case.should_meet_bound(arm)) for arm in case.arms(attempts=True)}
    scoring = [str(case.bound), case.fault.model_dump() if case.fault else None, arms]
    return fingerprint(training_files(case.folder), scoring)[:12]


def fingerprint(files: Sequence[Path], *settings: object) -> str:
    contents = [(file.name, _content(file)) for file in files]
    return hashlib.sha256(json.dumps([contents, settings], sort_keys=True).encode()).hexdigest()


def library_imports(case_folders: Iterable[Path]) -> list[str]:
    """What the cases take from the training libraries, as `module` or `module:name`.

    The libraries load their classes on first use, so importing the packages alone would save an arm little.
    """
    files = dict.fromkeys(file for folder in case_folders for file in training_files(folder))
    names = dict.fromkeys(name for file in files for name in _imports(file))
    return [name for name in names if re.split("[.:]", name)[0] in TRAINING_LIBRARIES]


def imported_late(libraries: Container[str]) -> Iterator[str]:
    return (name for library, names in _IMPORTED_LATE.items() if library in libraries for name in names)


def _content(file: Path) -> object:
    parsed = _parsed(file.read_bytes()) if file.suffix == ".py" else None
    return parsed[0] if parsed else hashlib.sha256(file.read_bytes()).hexdigest()


def _imports(file: Path) -> list[str]:
    parsed = _parsed(file.read_bytes()) if file.suffix == ".py" else None
    return parsed[1] if parsed else []


@cache  # most cases share most of the kit
def _parsed(source: bytes) -> tuple[object, list[str]] | None:
    """Its syntax and what it imports. None where it is faulty, which the arm's own log will say."""
    with suppress(SyntaxError, ValueError, RecursionError):
        tree, names = ast.parse(source), list[str]()
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names += [f"{node.module}:{alias.name}" for alias in node.names]
        return syntax_of(tree), names
    return None


def _files(folder: Path) -> list[Path]:
    """Not the folders within: those hold caches, and what the script wrote when it was run alone."""
    return sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
