"""`float32`: whatever asks for half precision gets float32, and autocast and loss scaling are off."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from trainwreck.recorder.process import places
from trainwreck.why.patches import experiment

HALF = (torch.float16, torch.bfloat16)


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@experiment.around
def hear_autocast(enter: Callable[..., Any], autocast: Any) -> Any:
    entered = enter(autocast)
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        dtype = torch.get_autocast_dtype(autocast.device)
        if torch.is_autocast_enabled(autocast.device) and dtype in HALF:
            experiment.heard.autocast = name_of(dtype)
    return entered


@experiment.around
def disabled(create: Callable[..., None], autocast_or_scaler: Any, *args: Any, **kwargs: Any) -> None:
    create(autocast_or_scaler, *args, **kwargs)
    autocast_or_scaler._enabled = False


def _hear_a_cast() -> None:
    if not torch.compiler.is_compiling() and (place := places.here("cast", keep_text=True)):
        experiment.heard.casts[place.file, place.line] = place


def _wide(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in HALF:
        _hear_a_cast()
        return torch.float32
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALF else value


@experiment.around
def with_wide_arguments(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()})


@experiment.around
def to_float(_: Callable[..., Any], tensor: Any, **kwargs: Any) -> Any:
    _hear_a_cast()
    return tensor.float(**kwargs)


@experiment.around
def cast(function: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """The tensor itself is left alone, so that a move to another device is still only that."""
    return function(tensor, *map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()})


def widen_new_weights(*_: Any) -> None:
    """Those that are made in half precision, or read from a file in it, with no cast."""
    register_module_parameter_registration_hook(_widen)
    register_module_buffer_registration_hook(_widen)


def _widen(_module: Any, _name: str, tensor: Any) -> None:
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in HALF:
        _hear_a_cast()
        tensor.data = tensor.data.float()
