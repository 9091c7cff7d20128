"""The versions and settings that two runs may differ in."""

import dataclasses
import enum
import platform
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.settings import innermost
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import is_compiled
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.tensors.graph import nodes_below
from trainwreck.run.records.settings import Setup

PACKAGES = """
    accelerate bitsandbytes datasets deepspeed diffusers flash_attn liger_kernel lightning numpy peft
    pytorch_lightning sentence_transformers timm tokenizers torch torchvision transformers triton trl unsloth xformers
""".split()  # noqa: SIM905
MAX_GROUPS = 8
MAX_LISTED = 16
_HOLDS_ARGUMENTS = re.compile(r"(_kwargs|_config)$|^rope_|_attention$")  # any other dict's keys may be text
_SEARCHED_NODES = 256
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_NARROW = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def plain_values(values: Mapping[str, Any], prefix: str = "", texts: Collection[str] = ()) -> dict[str, Any]:
    """Numbers, flags and choices. Any other text may be a path, a name or a token, so `texts` lists what is safe."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if not isinstance(name, str) or name.startswith("_") or not name.isidentifier():
            continue
        is_choice = isinstance(value, enum.Enum) and type(value).__module__.partition(".")[0] in PACKAGES
        value = value.value if is_choice else value
        kinds = (bool, int, float, str) if is_choice or name in texts else (bool, int, float)
        if value is None or type(value) in kinds:
            found[prefix + name] = value
        elif isinstance(value, dict) and _HOLDS_ARGUMENTS.search(name) and "." not in prefix[:-1]:
            found |= plain_values(value, f"{prefix}{name}.", texts)
        elif isinstance(value, list | tuple | set) and 0 < len(value) <= MAX_LISTED:
            items = [str(item) for item in value if type(item) in kinds]
            if len(items) == len(value):
                found[prefix + name] = ", ".join(sorted(items) if isinstance(value, set) else items)
    return found


def defaults_of(config: object, prefix: str = "") -> dict[str, Any]:
    """Of a dataclass's fields, spelled as `plain_values` spells them."""
    fields = dataclasses.fields(config) if dataclasses.is_dataclass(config) else ()
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    return plain_values(defaults, prefix, texts=defaults)


def _is_at_its_default(value: object, default: object) -> bool:
    """The library replaces an "auto" with None where it has nothing to choose."""
    return value == default or (default == "auto" and value is None)


class SetupObserver(Observer):
    """Writes `Setup` at the first update. Each library has a subclass."""

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        self.sleep_until()
        if not self.run.trained_modules or self.run.writer.rank:
            return
        model = self.run.trained_modules[0]
        values, defaults = self.values(model, step_state, optimizer), self.defaults(model)
        is_default = {
            name: _is_at_its_default(values[name], one) for name, one in defaults.items() if name in values
        }
        self.run.note(Setup(values=values, is_default=is_default))

    def defaults(self, model: torch.nn.Module) -> dict[str, Any]:
        return {}

    def values(
        self, model: torch.nn.Module, step_state: StepState, optimizer: torch.optim.Optimizer
    ) -> dict[str, Any]:
        raise NotImplementedError


class TorchSetup(SetupObserver):
    part = "setup"
    _narrow: str | None = None  # the dtype of the forward pass, where that is not float32

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        # A wrapper may turn autocast on inside the model's `forward`, so only the graph is sure to show it.
        if step_state.backward_passes == 1 and isinstance(loss, torch.Tensor):
            nodes = nodes_below(loss, _SEARCHED_NODES)
            dtypes = [one.dtype for node in nodes for one in getattr(node, "_input_metadata", ())]
            dtypes += [call.inputs.autocast for call in calls if call.inputs]
            self._narrow = next((name for dtype, name in _NARROW.items() if dtype in dtypes), None)

    def values(
        self, model: torch.nn.Module, step_state: StepState, optimizer: torch.optim.Optimizer | None
    ) -> dict[str, Any]:
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in PACKAGES}
        values: dict[str, Any] = {name: str(version) for name, version in versions.items() if version}
        device = next((weight.device.type for weight in model.parameters()), None)
        dropouts = [part for part in model.modules() if isinstance(part, torch.nn.Dropout)]
        values |= {
            "python": platform.python_version(),
            "seed": torch.initial_seed(),
            "device": device,
            "precision": self._narrow or _float32(model, device),
            "compiled": is_compiled(model),
            "model.training": model.training,
            "dropout": max((float(part.p) for part in dropouts if part.training), default=0.0),
            "micro_batches": step_state.backward_passes,
        }
        if not (self.run.trained_model and self.run.trained_model.sharded):
            values["model.parameters"] = sum(one.numel() for one in model.parameters() if not is_lazy(one))
        draws = [call.draw for micro in step_state.micro_batches for call in micro.calls if call.draw]
        if draws and draws[0].is_sized and (self.run.options.probes is True or _is_stock(draws[0].dataset)):
            values["data.rows"] = len(draws[0].dataset)
        values |= self.run.data_files.settings(self.run.options.text)
        groups = innermost(optimizer).param_groups[:MAX_GROUPS] if optimizer is not None else []
        for index, group in enumerate(groups):
            own = {name: value for name, value in group.items() if name != "params"}
            values |= plain_values(own, f"param_groups[{index}].")
        return values


def _is_stock(dataset: object) -> bool:
    return type(dataset).__module__.partition(".")[0] in ("builtins", "datasets", "numpy", "torch")


def _float32(model: torch.nn.Module, device: str | None) -> str:
    """On CUDA, convolutions round their inputs to TF32 by default, and matrix products on request."""
    if device != "cuda":
        return "float32"
    convolves = any(isinstance(part, _CONVOLUTIONS) for part in model.modules())
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # from torch 2.9. The older flags set these, and may then raise when read
        rounds = matmul.fp32_precision == "tf32" or (convolves and cudnn.conv.fp32_precision == "tf32")
    else:
        rounds = matmul.allow_tf32 or (convolves and cudnn.allow_tf32)
    return "tfloat32" if rounds else "float32"
