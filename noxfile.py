"""The project's commands. They share one virtual environment, so torch is installed once."""

import argparse
import hashlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests"]

ENVIRONMENT = Path(__file__).resolve().parent / ".nox" / "shared"
PYTHON = str(ENVIRONMENT / "bin" / "python")
ON_ANY_MACHINE = "not case and not gpu and not multi_gpu and not costly"
STACKS, NEWEST = Path("stacks"), "newest"
PINNED_STACKS = sorted(file.stem for file in STACKS.glob("20*.txt"))
OLDEST_TORCH, OLDEST_TRANSFORMERS = "torch-2.6", "transformers-4.56"
SOME_SKIPPED = 3
TASKS = str(ENVIRONMENT.with_name("tasks"))
RECORDER_TESTS = [
    "tests/recorder/test_unchanged.py",
    "tests/recorder/batches",
    "tests/detectors/causes/test_founding.py",
]
# TrainCheck takes minutes for each. These have one rank, and their faults act within its four steps.
COSTLY_CASES = ("bf16-updates-round-away", "fp16-adam-epsilon", "labels-shifted-twice", "padding-in-loss")


def group(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), *names)


def install(session: nox.Session, *groups: str) -> str:
    """Install the project with `groups`, at the versions of constraints.txt, unless that is already done."""
    if not Path(PYTHON).exists():
        session.run(sys.executable, "-m", "venv", str(ENVIRONMENT))
    session.env["PATH"] = os.pathsep.join([str(ENVIRONMENT / "bin"), os.environ["PATH"]])
    inputs = Path("pyproject.toml").read_bytes() + Path("constraints.txt").read_bytes()
    digest = hashlib.sha256(inputs + bytes(ENVIRONMENT)).hexdigest()
    tools = group(*groups)
    stamp = ENVIRONMENT / f"installed-{digest[:16]}"
    installed = set(stamp.read_text().splitlines()) if stamp.exists() else set()
    if stamp.exists() and installed >= set(tools):
        return PYTHON
    session.log("Installing; the first time takes a few minutes")
    session.run(PYTHON, "-m", "pip", "install", "-q", "-c", "constraints.txt", "-e", ".[cases]", *tools)
    # pip does this for an install that is not editable. Without it, PYTHONDONTWRITEBYTECODE slows every process.
    session.run(PYTHON, "-m", "compileall", "-q", "harness")
    for earlier in ENVIRONMENT.glob("installed-*"):
        earlier.unlink()
    stamp.write_text("\n".join(sorted(installed.union(tools))))
    return PYTHON


def install_stack(session: nox.Session, name: str, *groups: str) -> str:
    """Returns the Python of an environment that holds the stack."""
    home = ENVIRONMENT.with_name(f"stack-{name}")
    python = str(home / "bin" / "python")
    if not Path(python).exists():
        session.run(sys.executable, "-m", "venv", "--clear", str(home))
    if name == NEWEST:
        wanted = ["--upgrade", "--upgrade-strategy=eager", "-e", ".[cases]"]
    else:
        wanted = ["-r", str(STACKS / f"{name}.txt"), "-e", "."]
    session.run(python, "-m", "pip", "install", "-q", *wanted, *group(*groups))
    return python


def install_oldest_transformers(session: nox.Session) -> str:
    """Popular frameworks still pin it. It goes in front of the shared environment's."""
    python, older = install(session, "test"), ENVIRONMENT.with_name(OLDEST_TRANSFORMERS)
    if not older.exists():
        session.run(
            python, "-m", "pip", "install", "-q", "--no-deps", "--target", str(older), *group("compat")
        )
    # The newer libraries' pytest plugins cannot load beside the older ones.
    session.env.update(PYTHONPATH=str(older), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    return python


def install_oldest_torch(session: nox.Session) -> str:
    """It needs micromamba, as only conda-forge has a small CPU build of it."""
    home = ENVIRONMENT.with_name(OLDEST_TORCH)
    python = str(home / "bin" / "python")
    if not home.exists():
        packages = ["python=3.11", "pytorch=2.6.0=cpu_generic*", "pip"]
        session.run("micromamba", "create", "-qy", "-p", str(home), "-c", "conda-forge", *packages)
    pins = home / "constraints.txt"
    lines = Path("constraints.txt").read_text().splitlines()
    pins.write_text("\n".join(line for line in lines if not line.startswith(("torch==", "sympy=="))))
    session.run(
        python, "-m", "pip", "install", "-q", "-c", str(pins), "-e", ".[cases]", "pytest", "hypothesis"
    )
    session.env["CONDA_PREFIX"] = str(home)  # conda-forge's inductor looks for its headers there
    return python


def install_harbor(session: nox.Session) -> str:
    """It needs Python 3.12, which micromamba brings."""
    home = ENVIRONMENT.with_name("harbor")
    if not home.exists():
        session.run("micromamba", "create", "-qy", "-p", str(home), "-c", "conda-forge", "python=3.12", "pip")
    session.run(python := str(home / "bin" / "python"), "-m", "pip", "install", "-q", "harbor==0.26.0")
    return python


def own_options(session: nox.Session, *flags: str, stacks: list[str] | None = None) -> argparse.Namespace:
    """The options that the session takes for itself. `rest` holds the other arguments."""
    parser = argparse.ArgumentParser(f"nox -s {session.name} --", add_help=False, allow_abbrev=False)
    for flag in flags:
        parser.add_argument(flag, action="store_true")
    if stacks:
        parser.add_argument("--stack", choices=stacks)
    options, rest = parser.parse_known_args(session.posargs)
    return argparse.Namespace(**vars(options), rest=rest)


@nox.session
def cases(session: nox.Session) -> None:
    """Run and score the benchmark. After --: the arguments of `trainwreck cases`, and --stack NAME."""
    options = own_options(session, stacks=[*PINNED_STACKS, NEWEST])
    python = install_stack(session, options.stack) if options.stack else install(session)
    session.run(python, "-m", "trainwreck", "cases", *options.rest)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the harness's tests. After --: the arguments of pytest, --quick, and --stack NAME."""
    options = own_options(session, stacks=[NEWEST, OLDEST_TRANSFORMERS, OLDEST_TORCH])
    if options.stack == NEWEST:
        python, chosen = (
            install_stack(session, NEWEST, "test"),
            ["tests/recorder/integrations/test_inventory.py"],
        )
    elif options.stack == OLDEST_TRANSFORMERS:
        python, chosen = install_oldest_transformers(session), RECORDER_TESTS
    elif options.stack == OLDEST_TORCH:
        python = install_oldest_torch(session)
        chosen = [*RECORDER_TESTS, "tests/recorder/test_gpu_setups.py", "tests/recorder/test_footprint.py"]
    else:
        # The bench runs the cases side by side itself.
        workers = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"] * (
            "case" not in options.rest
        )
        python, chosen = install(session, "test"), workers
    session.run(python, "-m", "pytest", *chosen, "-m", ON_ANY_MACHINE, *options.rest)


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the cases and the recorder's tests on CUDA. It fails without a GPU, and on a skip."""
    session.run(
        install(session, "test"), "-m", "pytest", "--require-gpu", "-m", "gpu or multi_gpu", *session.posargs
    )


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff, mypy and the import rules, and count the modules on an import cycle."""
    install(session, "dev")
    session.run(PYTHON, "-m", "ruff", "check")
    session.run(PYTHON, "-m", "ruff", "format", "--check")
    session.run(
        PYTHON, "-m", "mypy", "harness", "tools", "noxfile.py", *sorted(Path().glob("benchmarks/**/*.py"))
    )
    with tempfile.TemporaryDirectory() as folder:
        # Each script is a module named `train`, so each gets a name.
        for script in [*Path().glob("cases/*/train.py"), *Path().glob("controls/*/train.py")]:
            shutil.copy(script, Path(folder, re.sub(r"\W", "_", str(script.parent)) + ".py"))
        session.run(PYTHON, "-m", "mypy", folder)
    session.run(str(ENVIRONMENT / "bin" / "lint-imports"))
    session.run(PYTHON, "-m", "tools.import_cycles")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the site into out/site. After --: --picture renews the README's picture, with Chromium."""
    if own_options(session, "--picture").picture:
        session.run(install(session, "test"), "-m", "tools.picture")
    session.run(install(session, "docs"), "-m", "tools.site")


@nox.session
def baseline(session: nox.Session) -> None:
    """Renew results/ and the pages generated from it: whole, or for the ids after --."""
    session.run(install(session, "peers"), "-m", "tools.baseline", *session.posargs)


@nox.session
def peers(session: nox.Session) -> None:
    """Score the other tools too. After --: the arguments of `trainwreck peers`."""
    usual = [word for case in COSTLY_CASES for word in ("--costly", case)]
    given = session.posargs if set(session.posargs) - {"--resume"} else [*usual, *session.posargs]
    session.run(install(session, "peers", "costly-peers"), "-m", "trainwreck", "peers", *given)


@nox.session
def tasks(session: nox.Session) -> None:
    """Export the tasks, and grade every fix and cheat. After --: ids, and --solvers or --harbor instead."""
    options, python = own_options(session, "--solvers", "--harbor"), install(session)
    shutil.rmtree(TASKS, ignore_errors=True)
    session.run(python, "-m", "trainwreck", "export", *options.rest, "--out", TASKS)
    if options.harbor:
        session.run(install_harbor(session), "tools/tasks/in_harbor.py", TASKS)
        return
    if options.solvers:
        session.run(python, "-m", "tools.tasks.solvers", "grade", TASKS)
    else:
        session.run(python, "-m", "tools.tasks.check", TASKS, *options.rest, "--keep")
    session.run(python, "-m", "tools.baseline", "--pages")


@nox.session
def stacks(session: nox.Session) -> None:
    """Run the suite on other releases of the libraries. After --: ids, and --regressions or --pairs."""
    options = own_options(session, "--regressions", "--pairs")
    if options.regressions:
        session.run(install(session), "-m", "tools.regressions", *options.rest)
    elif options.pairs:
        older = {name: install_stack(session, name) for name in PINNED_STACKS}
        for name, python in {"pinned": install(session), **older}.items():
            # A pair that differs is a result.
            session.run(
                python, "-m", "trainwreck", "pairs", "--out", f"out/pairs/{name}", success_codes=[0, 1]
            )
        session.run(PYTHON, "-m", "tools.pairs")
    else:
        _suite_on_each_stack(session)


def _suite_on_each_stack(session: nox.Session) -> None:
    regressed = []
    for name in (*PINNED_STACKS, NEWEST):
        command = [install_stack(session, name), "-m", "tools.stacks"]
        try:
            session.run(*command, "run", "--stack", name, *session.posargs, success_codes=[0, SOME_SKIPPED])
        except nox.command.CommandFailed:
            regressed.append(name)
    session.run(*command, "show")
    if regressed:
        session.error(f"not as in results/stacks: {', '.join(regressed)}")


@nox.session
def bench(session: nox.Session) -> None:
    """Measure the recorder's cost. After --: its arguments, or `logs`, `why`, `compare` or `saved` with theirs."""
    named = {file.stem: str(file) for file in Path("benchmarks").glob("*.py")}
    first, *rest = session.posargs or [""]
    script = [named[first], *rest] if first in named else ["benchmarks/recorder/run.py", *session.posargs]
    session.run(install(session), *script)
