"""MLflow has no off switch, so a store in the scratch folder stands in for each that is not on this disk."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from trainwreck.sandbox.inside.replacing import around_once_imported
from trainwreck.sandbox.inside.scratch import Scratch

_ON_DISK = ("", "file", "sqlite")  # and so protected like any file
_ALLOW_FILES = "MLFLOW_ALLOW_FILE_STORE"


def replace_remote_stores(scratch: Scratch, note_held: Callable[[str], None]) -> None:
    def builder(original: Callable[..., Any], registry: Any, store_uri: str) -> Any:
        scheme = store_uri.partition(":")[0].partition("+")[0] if ":" in store_uri else ""
        if scheme in _ON_DISK and not store_uri.startswith("databricks"):
            return original(registry, store_uri)
        note_held("the calls to mlflow")
        return lambda store_uri, **_: _store(scratch, "Model" in type(registry).__name__)

    around_once_imported("mlflow.tracking.registry", "StoreRegistry.get_store_builder", builder)


@functools.cache
def _store(scratch: Scratch, is_for_models: bool) -> Any:
    folder = str(Path(tempfile.mkdtemp(dir=scratch.temporary), "store"))
    package = "model_registry" if is_for_models else "tracking"
    kind = import_module(f"mlflow.store.{package}.file_store").FileStore
    before = os.environ.get(_ALLOW_FILES)
    os.environ[_ALLOW_FILES] = "true"
    try:
        return kind(folder) if is_for_models else type("StandIn", (_KnowsEveryId, kind), {})(folder, folder)
    finally:
        os.environ.pop(_ALLOW_FILES)
        os.environ.update({} if before is None else {_ALLOW_FILES: before})


class _KnowsEveryId:
    """The script may resume a run, or name an experiment, that only the real store has."""

    def get_experiment(self: Any, experiment_id: str | None) -> Any:
        if experiment_id is not None and not self._has_experiment(str(experiment_id)):
            self._create_experiment_with_id(f"experiment {experiment_id}", str(experiment_id), None, None)
        return super().get_experiment(experiment_id and str(experiment_id))  # type: ignore[misc]

    def _get_run_info(self: Any, run_uuid: str) -> Any:
        if self._find_run_root(run_uuid)[1] is None:
            fluent = sys.modules.get("mlflow.tracking.fluent")
            active = getattr(fluent, "_active_experiment_id", None)
            experiment = active or os.environ.get("MLFLOW_EXPERIMENT_ID")
            made = self.create_run(experiment, "", 0, [], run_uuid).info.run_id
            folder = Path(self._find_run_root(made)[1])
            meta = folder / "meta.yaml"
            text = meta.read_text("utf-8").replace(f": {made}\n", f": '{made}'\n")
            meta.write_text(text.replace(made, run_uuid), "utf-8")
            folder.rename(folder.with_name(run_uuid))
        return super()._get_run_info(run_uuid)  # type: ignore[misc]
