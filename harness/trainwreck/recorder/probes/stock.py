"""The code that `watch` may run again by default: that of the libraries which we test, and nothing of the user's.

A model is looked over before a probe. While it runs, any other function is stopped before its first line, whichever
way it was reached: as a replaced method, a registered attention or loss, a tensor subclass or a patched library.
"""

import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import TypeVar

import torch
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize

from trainwreck.recorder.process.guard import CannotSee

T = TypeVar("T")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MODEL_LIBRARIES = ("bitsandbytes", "diffusers", "peft", "transformers", "trl")
_LIBRARIES = {"accelerate", "torch", *_MODEL_LIBRARIES}
_CALLED_BY_THEM = {
    *("einops", "flash_attn", "flash_attn_interface", "huggingface_hub", "kernels", "mpmath", "numpy"),
    *("optree", "packaging", "scipy", "sympy", "trainwreck", "typing_extensions"),
}
# What these call is not the model: a log's handler, an import hook, a compiler.
_SERVICES = {"importlib", "logging", "triton", "warnings"}
_MODULES = (
    *_MODEL_LIBRARIES,
    *("torch.nn.modules", "torch.nn.utils", "torch._dynamo", "torch.distributed.algorithms._checkpoint"),
)
# Hooks that are part of how a model computes. The libraries' others count, time or offload.
_COMPUTING_HOOKS = (
    *("peft", "torch.nn.utils", "transformers.integrations.neftune", "transformers.modeling_utils"),
    *("transformers.models", "transformers.trainer_utils", "transformers.utils", "trl.trainer"),
)
_STANDARD_LIBRARY = inspect.__file__.rpartition(os.sep)[0] + os.sep
_stock_files: set[str] = set()


class HeldBack(CannotSee):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"running {what} again could change the run, so `watch` held back",
            "`trainwreck check` would see more, and so would `watch --probes`.",
        )


class _Stopped(BaseException):
    """No `except Exception` in a library swallows it."""


def home_of(code: object) -> str:
    """The name of the module that defines a class or a callable."""
    while isinstance(code, functools.partial):
        code = code.func
    return getattr(code, "__module__", None) or ""


def is_a_librarys(code: object) -> bool:
    return home_of(code).partition(".")[0] in {*_LIBRARIES, "deepspeed"}


def _is_within(code: object, packages: tuple[str, ...]) -> bool:
    return f"{home_of(code)}.".startswith(tuple(f"{package}." for package in packages))


def script_has_hooks(model: torch.nn.Module, kinds: Collection[str] = HOOKS) -> bool:
    """Which a probe leaves out."""
    hooks = (hook for part in model.modules() for kind in kinds for hook in vars(part)[kind].values())
    return not all(map(is_a_librarys, hooks))


def require_stock(modules: list[torch.nn.Module], with_script_hooks: bool) -> None:
    """Raises HeldBack unless all the state of these modules is in their attributes, which a probe stands in for."""
    for kind in dict.fromkeys(base for module in modules for base in type(module).__mro__):
        if issubclass(kind, torch.nn.Module) and not _is_within(kind, _MODULES):
            raise HeldBack(f"{kind.__name__} (not a stock module)")
    own = set(map(id, modules))
    for module in modules:
        hooks = [hook for kind in HOOKS for hook in vars(module)[kind].values()]
        running = hooks if with_script_hooks else filter(is_a_librarys, hooks)
        if not all(_is_within(hook, _COMPUTING_HOOKS) for hook in running):
            raise HeldBack("the hooks on the model")
        if _is_offloaded(module):
            raise HeldBack("a model whose weights are offloaded")
        if _has_cudnn_dropout(module):
            raise HeldBack(f"{type(module).__name__} (cuDNN keeps its dropout's state)")
        for name, value in vars(module).items():
            if callable(value) and _escapes(value, own):
                raise HeldBack(f"{type(module).__name__}.{name} (not stock code)")
    if any(getattr(torch_module, f"_global{kind}") for kind in HOOKS):
        raise HeldBack("the hooks on all modules")
    if torch._C._len_torch_dispatch_stack() or parametrize._cache_enabled or sys.getprofile():
        raise HeldBack("a model inside a profiler, a dispatch mode or `parametrize.cached`")


def _is_offloaded(module: torch.nn.Module) -> bool:
    """accelerate and diffusers wrap `forward` to move the real weights. A `device_map` alone moves only the inputs."""
    wrappers = (vars(module).get(name) for name in ("_hf_hook", "_diffusers_hook"))
    moves = any(one is not None and type(one).__name__ != "AlignDevicesHook" for one in wrappers)
    return moves or any(weight is not None and weight.is_meta for weight in module._parameters.values())


def _has_cudnn_dropout(module: torch.nn.Module) -> bool:
    is_stacked = isinstance(module, torch.nn.RNNBase) and module.num_layers > 1
    return bool(is_stacked and module.dropout and any(weight.is_cuda for weight in module.parameters()))


def _escapes(function: object, own: set[int]) -> bool:
    """Whether it is another model's, or is compiled code, which cannot be stopped."""
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module):
        return id(owner) not in own
    is_python = any(hasattr(one, "__code__") for one in (function, type(function).__call__))
    return not (is_python or isinstance(function, type) or is_a_librarys(function))


def run_stock_code(work: Callable[[], T]) -> T:
    """Raises HeldBack in place of the first other function that `work` calls."""
    collects = gc.isenabled()
    gc.disable()  # a collection runs the script's finalizers, which must not be stopped
    sys.setprofile(_stop_other_code)
    try:
        return work()
    except _Stopped as stopped:
        raise HeldBack(f"{stopped} (not stock code)") from None
    finally:
        sys.setprofile(None)
        if collects:
            gc.enable()


def _stop_other_code(frame: FrameType, event: str, _: object) -> None:
    if event != "call" or frame.f_code.co_filename in _stock_files or _is_stock(frame):
        return
    caller: FrameType | None = frame
    while caller is not None and caller.f_code is not run_stock_code.__code__:
        if _package_of(caller) in _SERVICES or _handles_a_signal(caller):
            return
        caller = caller.f_back
    raise _Stopped(frame.f_code.co_qualname.rpartition("<locals>.")[2])


def _is_stock(frame: FrameType) -> bool:
    file, package = frame.f_code.co_filename, _package_of(frame)
    if file == "<string>":  # the methods that `dataclass` and `namedtuple` write
        return frame.f_code.co_qualname.startswith("__create_fn__") or package.startswith("namedtuple_")
    is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)
    is_known = package in _LIBRARIES | _CALLED_BY_THEM and file == frame.f_globals.get("__file__")
    if is_standard or is_known or file.startswith("<frozen "):
        _stock_files.add(file)
    return file in _stock_files


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _handles_a_signal(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts."""
    given = list(frame.f_locals.values())
    given += [item for value in given if type(value) is tuple for item in value]
    return frame.f_back is not None and any(value is frame.f_back for value in given)
