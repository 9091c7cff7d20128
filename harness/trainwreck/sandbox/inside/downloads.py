"""Keeps what a library has just downloaded into its cache, before the script can touch it.

A file is kept for where it came from, and never for where it lies. What is missing here is only downloaded again.
Other downloads are thrown away, since a script may take an archive that is there for one that it has unpacked.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainwreck.sandbox.inside.carrier import carry_out
from trainwreck.sandbox.inside.replacing import around_once_imported
from trainwreck.sandbox.inside.scratch import Scratch

_HUB, _TORCH_HUB, _DATASETS = "huggingface_hub.file_download", "torch.hub", "datasets.utils.file_utils"


def keep_downloads(scratch: Scratch) -> None:
    fetched: set[str] = set()

    def linked_by_the_hub(given: dict[str, Any], _: object) -> None:
        blob, pointer = Path(given["src"]), Path(given["dst"])
        repository = blob.parents[1]
        commit = pointer.relative_to(repository / "snapshots").parts[0]
        needs = _needs(repository.parent, sys.modules[_HUB].constants.HF_HUB_CACHE)
        if str(blob) in fetched:
            fetched.remove(str(blob))
            carry_out(scratch, blob, needs)
        carry_out(scratch, pointer, needs, as_link=True)
        for branch in (repository / "refs").rglob("*"):
            if branch.is_file() and branch.read_bytes() == commit.encode():
                carry_out(scratch, branch, needs)

    def fetched_by_torch(given: dict[str, Any], _: object) -> None:
        path, cache = Path(given["dst"]).expanduser(), Path(sys.modules[_TORCH_HUB].get_dir(), "checkpoints")
        if path.parent.resolve() == cache.resolve():
            carry_out(scratch, path, Path("/"))

    def stored_by_datasets(_: object, path: str) -> None:
        fetched.remove(f"{path}.incomplete")
        needs = _needs(Path(path).parent, sys.modules[_DATASETS].config.DOWNLOADED_DATASETS_PATH)
        for name in (path, f"{path}.json"):
            carry_out(scratch, Path(name), needs)

    _after(_HUB, "_download_to_tmp_and_move", lambda given, _: fetched.add(str(given["destination_path"])))
    _after(_HUB, "_create_symlink", linked_by_the_hub)
    _after(_TORCH_HUB, "download_url_to_file", fetched_by_torch)
    _after(_DATASETS, "fsspec_get", lambda given, _: fetched.add(given["temp_file"].name))
    _after(_DATASETS, "get_from_cache", stored_by_datasets)


def _needs(cache: Path, configured: str | Path) -> Path:
    """A cache that the script names and makes may lie in its output folder, which the real run must not find."""
    return Path("/") if cache.resolve() == Path(configured).expanduser().resolve() else cache.resolve()


def _after(module: str, name: str, then: Callable[[dict[str, Any], Any], None]) -> None:
    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with contextlib.suppress(AttributeError, LookupError, OSError, TypeError, ValueError):
            then(inspect.signature(original).bind(*args, **kwargs).arguments, result)
        return result

    around_once_imported(module, name, call)
