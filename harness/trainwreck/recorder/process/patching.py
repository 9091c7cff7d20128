"""Wraps a library's function so that the recorder hears of its calls, and so that no call can come to harm.

A listener is a generator. What comes before its `yield` runs before the call, the `yield` gives the result or
raises the call's error, and a listener that returns without yielding is not interested. One with nothing to wait for
is a plain function. The library's function is called by the wrapper alone, exactly once, with the arguments
as they came.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch

from trainwreck.recorder.integrations.inventory import Patch, resolve
from trainwreck.recorder.process import active

Listening: TypeAlias = Generator[None, Any, None]


class Parameters(NamedTuple):
    names: list[str]
    read: dict[str, tuple[int, str, Any]]  # the listener's name for one -> its position, keyword and default


class Arguments:
    """A call's arguments, by the names that its entry in the inventory lists."""

    __slots__ = ("_parameters", "args", "kwargs")

    def __init__(self, parameters: Parameters, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._parameters, self.args, self.kwargs = parameters, args, kwargs

    def named(self) -> dict[str, Any]:
        """Every argument that was given."""
        return dict(zip(self._parameters.names, self.args, strict=False)) | self.kwargs

    def __getitem__(self, name: str) -> Any:
        position, keyword, default = self._parameters.read[name]
        return self.args[position] if 0 <= position < len(self.args) else self.kwargs.get(keyword, default)


def find(module: ModuleType, patch: Patch) -> tuple[Any, str]:
    """The owner of the patched function, and its name there."""
    owner_name, _, names = patch.target.rpartition(".")
    owner = getattr(module, owner_name) if owner_name else module
    if name := next((name for name in names.split("|") if hasattr(owner, name)), None):
        return owner, name
    raise AttributeError(f"there is no {patch.target}")


def apply(module: ModuleType, patch: Patch) -> None:
    owner, name = find(module, patch)
    listener = resolve(patch.listener)
    if patch.takes_the_owner:
        listener(owner, name)
    elif patch.overridden:
        wrap_in_every_subclass(owner, patch)
    else:
        wrap(owner, name, listener, patch)


def wrap_in_every_subclass(base: Any, *patches: Patch) -> None:
    """Those that are defined later too. A listener hears an override that calls its base twice."""
    listeners = {patch: resolve(patch.listener) for patch in patches}  # now: nothing guards a class statement

    def follow(kind: Any) -> None:
        for patch, listener in listeners.items():
            name = patch.target.rpartition(".")[2]
            if inspect.isfunction(vars(kind).get(name)):
                with contextlib.suppress(TypeError):  # someone else's method of the same name
                    wrap(kind, name, listener, patch)

    def subclassed(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        follow(kind)

    kinds = [base]
    for kind in kinds:
        kinds += [one for one in kind.__subclasses__() if one not in kinds]
        follow(kind)
    base.__init_subclass__ = classmethod(subclassed)


def wrap(owner: Any, name: str, listener: Callable[..., Listening | None], patch: Patch) -> None:
    stored = inspect.getattr_static(owner, name)
    bound = isinstance(stored, staticmethod | classmethod)
    original = stored.__func__ if bound else stored
    parameters, part = parameters_of(original, patch), patch.part

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        recorder = active.recorder
        if recorder is None or torch.compiler.is_compiling() or part in recorder.guard.blind_spots:
            return original(*args, **kwargs)
        if patch.place and recorder.is_free():
            recorder.guard("places", recorder.runs.note_a_place, patch.place, args[:2])
        listening = recorder.guard(part, listener, recorder, Arguments(parameters, args, kwargs))
        if listening is None or not _resume(recorder, part, listening.send, None):
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            _tell_of(error, recorder, part, listening)
            raise
        _resume(recorder, part, listening.send, result)
        return result

    patched = functools.wraps(original)(torch._disable_dynamo(wrapper)) if patch.never_compiled else wrapper
    setattr(owner, name, type(stored)(patched) if bound else patched)


def parameters_of(function: Any, patch: Patch) -> Parameters:
    found = {}
    parameters = inspect.signature(function).parameters if patch.arguments else {}
    for names in patch.arguments:
        name = next((name for name in names.split("|") if name in parameters), None)
        if name is None:
            raise TypeError(f"{patch.target} takes no argument {names}")
        parameter = parameters[name]
        position = list(parameters).index(name) if parameter.kind is not parameter.KEYWORD_ONLY else -1
        default = None if parameter.default is parameter.empty else parameter.default
        found[names.partition("|")[0]] = (position, name, default)
    return Parameters(list(parameters), found)


def _resume(recorder: Any, part: str, send: Callable[[Any], None], value: Any) -> bool:
    """Whether the listener is waiting for more."""
    try:
        send(value)
    except StopIteration:
        return False
    except Exception as error:
        recorder.guard.give_up(part, error)
        return False
    return True


def _tell_of(error: BaseException, recorder: Any, part: str, listening: Listening) -> None:
    traceback = error.__traceback__
    try:
        listening.throw(error)
    except StopIteration:
        pass
    except BaseException as raised:
        if raised is not error and raised.__cause__ is not error and isinstance(raised, Exception):
            recorder.guard.give_up(part, raised)
    error.__traceback__ = traceback
