"""Derives the user's script and its config from a case, which stays their one source."""

import ast
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from trainwreck.bench.case import Case
from trainwreck.bench.tasks.one_arm import OneArm
from trainwreck.bench.tasks.spec import CONFIG, SCRIPT, SEED
from trainwreck.errors import InputError

PARTS = ("write_project", "train", "measure")
_BLANK_LINE = "_blank_line_"
_IMPORTS = "import json\nfrom pathlib import Path\nfrom transformers import set_seed"
_READ_CONFIG = f'CONFIG = json.loads(Path("{CONFIG}").read_text())'
_START = 'if __name__ == "__main__":\n    main()'


def user_files(case: Case, arm: str) -> dict[str, str]:
    """The case's `train`, with what it uses and nothing else. Its numeric constants become the config."""
    source = case.script.read_text(encoding="utf-8-sig")
    try:
        statements = list(_one_name_each(ast.parse(source).body))
    except SyntaxError as error:
        raise InputError(f"{case.script}, line {error.lineno}: {error.msg}") from error
    defined = {name: line for line in statements if (name := _name_of(line))}
    train = defined.get("train")
    if not (set(PARTS) <= set(defined) and isinstance(train, ast.FunctionDef) and train.args.args):
        raise InputError(f"{case.script} needs the functions {', '.join(PARTS)} to become a task")

    main = _as_main(train, arm)
    used = _used_by(main, defined)
    config = {
        name.lower(): value for name, line in used.items() if (value := _setting(name, line)) is not None
    }
    imports = [
        line for line in statements if isinstance(line, ast.Import | ast.ImportFrom) and not _is_ours(line)
    ]
    kept = [line for name, line in used.items() if name.lower() not in config or not name.isupper()]
    body = [_AsTyped(config, source.splitlines()).visit(line) for line in (*kept, main)]
    text = "\n".join([_IMPORTS, *map(_text, imports), "", _READ_CONFIG, *map(_text, body), _START])
    script = _tidied(text.replace(_BLANK_LINE, ""), f"{case.script}, arm {arm}")
    return {SCRIPT: script, CONFIG: json.dumps(config, indent=2) + "\n"}


def _one_name_each(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for line in statements:
        match line:
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                yield from (ast.Assign([name], value) for name, value in zip(names, values, strict=True))
            case _:
                yield line


def _name_of(line: ast.stmt) -> str | None:
    match line:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def _is_ours(line: ast.stmt) -> bool:
    return bool(re.match(r"(from|import) trainwreck\b", ast.unparse(line)))


def _as_main(train: ast.FunctionDef, arm: str) -> ast.FunctionDef:
    """What `train` returns is for the case's page, and so is left out."""
    values = {"arm": arm, "seed": SEED, "device": "cpu", "model": None, "data": None}
    if isinstance(train.body[-1], ast.Return):
        del train.body[-1]
    OneArm(train.args.args.pop().arg, values).visit(train)
    train.name, train.returns = "main", ast.Constant(None)
    train.body.insert(0, ast.Expr(ast.Call(ast.Name("set_seed"), [ast.Constant(SEED)], [])))
    return train


def _used_by(main: ast.stmt, defined: dict[str, ast.stmt]) -> dict[str, ast.stmt]:
    """In the order of the source."""
    reached = [main]
    for line in reached:  # grows as it goes
        inner = [node for node in ast.walk(line) if isinstance(node, ast.Name | ast.arg)]
        own = {node.arg for node in inner if isinstance(node, ast.arg)}
        own |= {node.id for node in inner if isinstance(node, ast.Name) and _is_stored(node)}
        read = {node.id for node in inner if isinstance(node, ast.Name)} - own
        reached += [defined[name] for name in read & set(defined) if defined[name] not in reached]
    return {name: line for name, line in defined.items() if line in reached[1:]}


def _is_stored(name: ast.Name) -> bool:
    return isinstance(getattr(name, "ctx", None), ast.Store)


def _setting(name: str, line: ast.stmt) -> float | None:
    match line:
        case ast.Assign(value=ast.Constant(value=int() | float() as value)) if name.isupper():
            return value
    return None


class _AsTyped(ast.NodeTransformer):
    """Reads the settings from the config, drops docstrings, and keeps the blank lines that `unparse` would lose."""

    def __init__(self, config: dict[str, float], lines: list[str]) -> None:
        self.config, self.lines = config, lines

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id.isupper() and node.id.lower() in self.config:
            return ast.Subscript(ast.Name("CONFIG"), ast.Constant(node.id.lower()))
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        node.body = [one for line in node.body for one in (*self._space_before(line), line)]
        return node

    def _space_before(self, line: ast.stmt) -> list[ast.stmt]:
        above = (text.strip() for text in reversed(self.lines[: getattr(line, "lineno", 1) - 1]))
        is_apart = next((text for text in above if not text.startswith("#")), None) == ""
        return [ast.Expr(ast.Name(_BLANK_LINE))] * is_apart


def _text(node: Any) -> str:
    return ast.unparse(ast.fix_missing_locations(node))


def _tidied(text: str, origin: str) -> str:
    """Sorts the imports and drops the unused ones. An unknown name is one of ours, and an unused one is a hint."""
    for command in (
        ["check", "--select=I,F401,F811,F821,F841", "--fix", "--output-format=concise"],
        ["format"],
    ):
        ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", "--line-length=110"]
        done = subprocess.run(
            [*ruff, f"--stdin-filename={SCRIPT}", "-"], input=text, capture_output=True, encoding="utf-8"
        )
        if done.returncode:
            faults = dict.fromkeys(re.findall(r": F\d+ (.*)", done.stderr)) or [done.stderr.strip()]
            raise InputError(
                f"{origin}: `train` does not stand alone as a user's script: {'; '.join(faults)}"
            )
        text = done.stdout
    return text
