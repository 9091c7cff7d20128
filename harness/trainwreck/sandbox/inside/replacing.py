"""Puts a function around another or in its place, under every name that it has been imported by."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from trainwreck.recorder.process.imports import when_imported


class Replacement:
    """Like a built-in function, it is pickled by name and does not become a method when a class holds it."""

    def __init__(self, original: Any, call: Callable[..., Any], module: str) -> None:
        functools.update_wrapper(self, original, updated=())
        self.__module__, self._name, self._call = module, original.__name__, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def around(
    owner: Any, target: str, call: Callable[..., Any], packages: tuple[str, ...] | None = None
) -> None:
    """`target` is `function` or `Class.method`. `call` gets the original, and then its arguments."""
    *path, name = target.split(".")
    owner = functools.reduce(getattr, path, owner)
    original = getattr(owner, name)
    is_function = inspect.isroutine(original)

    @functools.wraps(original, updated=functools.WRAPPER_UPDATES if is_function else ())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)
    if is_function and isinstance(owner, ModuleType):
        replace_everywhere({original: wrapper}, packages)


def around_once_imported(module: str, target: str, call: Callable[..., Any], *first: Any) -> None:
    """`call` gets `first` before the original. A version of the library that lacks `target` is left alone."""

    def patch(imported: ModuleType) -> None:
        with contextlib.suppress(AttributeError, TypeError):
            around(imported, target, functools.partial(call, *first), (module.partition(".")[0],))

    when_imported(module, patch)


def replace_everywhere(replacements: Mapping[Any, Any], packages: tuple[str, ...] | None = None) -> None:
    by_identity = {id(original): new for original, new in replacements.items()}
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        wanted = package in packages if packages else package not in ("posix", "_io", "trainwreck")
        if wanted and isinstance(module, ModuleType):
            for attribute, value in list(vars(module).items()):
                if id(value) in by_identity:
                    setattr(module, attribute, by_identity[id(value)])
                elif package in ("glob", "pathlib") and isinstance(value, type):
                    _replace_static_methods(value, by_identity)


def _replace_static_methods(owner: type, by_identity: Mapping[int, Any]) -> None:
    for attribute, value in list(vars(owner).items()):
        if isinstance(value, staticmethod) and id(value.__func__) in by_identity:
            setattr(owner, attribute, staticmethod(by_identity[id(value.__func__)]))
