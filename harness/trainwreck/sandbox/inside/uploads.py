"""Keeps a half-trained model off the Hugging Face Hub. Downloads are left alone."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from trainwreck.recorder.process.active import warn
from trainwreck.recorder.process.imports import when_imported
from trainwreck.sandbox.inside.replacing import around, replace_everywhere

# How the methods of HfApi that change something begin.
CHANGING = (
    *("batch_", "copy_", "create_", "delete_", "duplicate_", "merge_", "move_", "permanently_"),
    *("preupload_", "super_squash_", "sync_", "update_", "upload_"),
)


def skip_uploads() -> None:
    when_imported("huggingface_hub.hf_api", _skip_changes)


def _skip_changes(hub: ModuleType) -> None:
    try:
        names = [name for name in vars(hub.HfApi) if name.startswith(CHANGING)]
        for name in names:
            around(hub.HfApi, name, functools.partial(_skip, hub))
        # The module's functions are methods of one instance, and were bound before now.
        bound = {getattr(hub, name): getattr(hub.api, name) for name in names if hasattr(hub, name)}
        replace_everywhere(bound, ("huggingface_hub",))
    except Exception as error:
        warn(f"uploads are not held back, since this huggingface_hub is not understood ({error!r:.200})")


def _skip(hub: ModuleType, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _say_skipped()
    result = None
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):  # another version of it
        given = inspect.signature(method).bind_partial(*args, **kwargs).arguments
        result = _answer(hub, method.__name__, args[0].endpoint, given.get("repo_id") or "model")
    if not kwargs.get("run_as_future"):
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _answer(hub: ModuleType, method: str, endpoint: str, repository: str) -> Any:
    """Enough of what the Hub would say for `push_to_hub` to go on."""
    address = f"{endpoint}/{repository if '/' in repository else 'user/' + repository}"
    if method == "create_repo":
        return hub.RepoUrl(address, endpoint=endpoint)
    if method not in ("create_commit", "upload_file", "upload_folder"):
        return None
    fields = {"commit_url": f"{address}/commit/0", "commit_message": "", "commit_description": "", "oid": "0"}
    if "_endpoint" in hub.CommitInfo.__dataclass_fields__:
        fields["_endpoint"] = endpoint
    return hub.CommitInfo(**fields)


@functools.cache
def _say_skipped() -> None:
    print("trainwreck: nothing is uploaded to the Hugging Face Hub during a check.", file=sys.stderr)
