"""Uses each tracker's own off switch, whatever the script asks for.

This keeps scripts running, where a client would fail or wait for its server. It is not what keeps the servers safe:
what a client that is missing here sends is held back like anything else.
"""

import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from trainwreck.recorder.process.imports import when_imported
from trainwreck.sandbox.inside.network.mlflow_store import replace_remote_stores
from trainwreck.sandbox.inside.replacing import around_once_imported
from trainwreck.sandbox.inside.scratch import Scratch

# These may not even download.
TRACKERS = (
    *("aim", "azureml", "clearml", "codecarbon", "comet_ml", "dagshub", "dvc_studio_client", "dvclive"),
    *("litlogger", "lightning_sdk", "mlflow", "neptune", "neptune_scale", "swanlab", "trackio", "wandb"),
)
_VARIABLES = {
    "CLEARML_OFFLINE_MODE": "1",
    "DVC_STUDIO_OFFLINE": "true",
    "LIGHTNING_DISABLE_VERSION_CHECK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "SWANLAB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}

Switch = Callable[..., Any]  # gets a tracker's function, and then its arguments


def _given(**forced: Any) -> Switch:
    def switch(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(original)
        call = signature.bind(*args, **kwargs)
        call.arguments.update({name: value for name, value in forced.items() if name in signature.parameters})
        return original(*call.args, **call.kwargs)

    return switch


def _returning(result: Any) -> Switch:
    return lambda *args, **kwargs: result


def _inert(*_: Any, **__: Any) -> Any:
    from unittest.mock import MagicMock

    return MagicMock()


def _refused(original: Any, /, *_: Any, **__: Any) -> None:
    raise ConnectionError(
        f"{original.__qualname__} needs the tracker's server, which a trial run does not reach. "
        "To let it, and so log this run there, pass --allow-host all."
    )


def _switches(scratch: Scratch) -> dict[str, dict[str, Switch]]:
    return {
        "aim": {"Run.__init__": _given(repo=str(scratch.temporary / "aim"), run_hash=None)},
        "clearml": {
            "Task.set_offline": _returning(None),
            "Task.execute_remotely": _returning(None),
            "OutputModel.update_weights": _returning(None),
            "OutputModel.update_weights_package": _returning(None),
        },
        "comet_ml": {
            "start": _given(online=False, mode="create", experiment_key=None),
            "login": _returning(None),
            "Experiment.__init__": _given(disabled=True),
        },
        "dagshub": {"init": _returning(None)},
        "litlogger": {"Experiment": _inert, "init": _inert},
        "neptune": {"Run.__init__": _given(mode="debug", with_id=None)},
        "swanlab": {"init": _given(mode="disabled", resume="never", id=None), "login": _returning(True)},
        "trackio": {
            "init": _given(dataset_id=None, bucket_id=None, webhook_url=None, resume="allow"),
            "utils.resolve_space_id_and_server_url": _returning((None, None)),
        },
        "wandb": {
            "init": _given(mode="disabled"),
            "login": _returning(True),
            **dict.fromkeys(("Api.__init__", "agent", "sweep"), _refused),
        },
    }


def switch_trackers_off(scratch: Scratch, note_held: Callable[[str], None]) -> None:
    def throw(module: str, switch: Switch, /, *args: Any, **kwargs: Any) -> Any:
        note_held(f"the calls to {module}")
        return switch(*args, **kwargs)

    os.environ.update(_VARIABLES)
    os.environ.pop("WANDB_SERVICE", None)  # a helper process of the user's own run
    replace_remote_stores(scratch, note_held)
    when_imported("transformers.integrations.integration_utils", _silence_callbacks)
    for module, switches in _switches(scratch).items():
        for target, switch in switches.items():
            around_once_imported(module, target, throw, module, switch)


def _silence_callbacks(module: ModuleType) -> None:
    for kind in ("AzureMLCallback", "DagsHubCallback", "FlyteCallback"):
        if callback := getattr(module, kind, None):
            for name in ("setup", *(name for name in dir(callback) if name.startswith("on_"))):
                setattr(callback, name, _returning(None))
