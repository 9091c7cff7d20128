"""Where a trial's writes go: the caches that keep them, and the scratch folder that does not."""

import contextlib
import getpass
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainwreck.errors import InputError
from trainwreck.recorder.trial.scratch import PREFIX, Scratch
from trainwreck.watching.trial.mounts import IN_MEMORY, LOCAL_DISKS, mount_of, read_mounts

SECONDS_TO_CLAIM = 60  # a younger scratch folder may not be locked yet

# A variable that names a library's home, its default under ~/.cache, and the caches inside.
_HOMES = [
    ("HF_HOME", "huggingface", ("hub", "datasets", "xet", "modules")),
    ("TORCH_HOME", "torch", ("hub",)),
]
_CACHE_VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"),
    *("HF_MODULES_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
    *("PIP_CACHE_DIR", "CUDA_CACHE_PATH"),
)
_CACHE_WORDS = ("cache", "huggingface", "triton", "inductor", "torch_extensions")


def inductor_cache() -> Path:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")


def cache_folders(environment: Mapping[str, str], theirs: list[Path]) -> list[Path]:
    """The download and compile caches, made where they are missing. None holds any of the user's paths `theirs`."""
    theirs = [*theirs, _home(environment), Path(tempfile.gettempdir()).resolve()]
    caches = []
    for cache, by_variable in _candidates(environment, theirs):
        if _holds_any(cache, theirs):
            continue
        if not (by_variable and cache.is_relative_to(Path.cwd())):
            with contextlib.suppress(OSError):
                cache.mkdir(parents=True, exist_ok=True)
        if os.access(cache, os.W_OK) and cache.is_dir():
            caches.append(cache)
    return sorted(set(caches))


def _candidates(environment: Mapping[str, str], theirs: list[Path]) -> Iterator[tuple[Path, bool]]:
    shared = _user_cache(environment)
    for variable, default, caches in _HOMES:
        home = Path(environment.get(variable) or shared / default).expanduser().resolve()
        if not _holds_any(home, theirs):
            yield from (((home / cache).resolve(), variable in environment) for cache in caches)
    for cache in (shared / "pip", shared / "torch_extensions", _home(environment) / ".triton"):
        yield cache.resolve(), False
    for variable in _CACHE_VARIABLES:
        if environment.get(variable):
            cache = Path(environment[variable]).expanduser().resolve()
            if _is_only_a_cache(cache):
                yield cache, True


def _is_only_a_cache(folder: Path) -> bool:
    """A variable may as well name a folder such as /scratch/me, which holds checkpoints too."""
    if any(word in folder.name.lower() for word in _CACHE_WORDS) or ".cache" in folder.parts:
        return True
    try:
        names = [entry.name for entry in folder.iterdir()]
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    of_the_hub = ("models--", "datasets--", "spaces--", "blobs", ".", "version", "CACHEDIR.TAG")
    return ".locks" in names and all(name.startswith(of_the_hub) for name in names)


def _holds_any(folder: Path, paths: list[Path]) -> bool:
    return any(path.is_relative_to(folder) for path in paths)


def _home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("HOME") or Path.home()).resolve()


def _user_cache(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_CACHE_HOME") or _home(environment) / ".cache")


def new_scratch() -> Scratch:
    """On a local disk if there is one, and in memory only as a last resort."""
    mounts = read_mounts()

    def preference(folder: Path) -> int:
        kind = mount_of(folder, mounts).kind
        return 0 if kind in LOCAL_DISKS else 2 if kind in IN_MEMORY else 1

    folders = [Path(tempfile.gettempdir()), Path("/var/tmp"), _user_cache(os.environ)]
    for folder in sorted((folder.resolve() for folder in folders), key=preference):
        with contextlib.suppress(OSError):
            return _new_in(folder)
    raise InputError("there is no folder for temporary files. Set TMPDIR to one that you can write to")


def new_mailbox() -> Scratch | None:
    """A folder for the recordings of other nodes, which usually share the home folder if nothing else."""
    with contextlib.suppress(OSError):
        folder = _user_cache(os.environ).resolve() / "trainwreck"
        folder.mkdir(parents=True, exist_ok=True)
        return _new_in(folder)
    return None


def _new_in(folder: Path) -> Scratch:
    """What a trial on this node left behind, when all its processes were killed at once, goes first."""
    prefix = f"{PREFIX}{os.uname().nodename[:12]}-"
    for old in folder.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            status = old.lstat()
            if status.st_uid == os.geteuid() and time.time() - status.st_mtime > SECONDS_TO_CLAIM:
                Scratch(old).discard_once_unused(wait=False)
    return Scratch(Path(tempfile.mkdtemp(prefix=prefix, dir=folder)))
