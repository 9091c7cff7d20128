"""Find out why a fine-tuning run failed."""

# Every watched process imports this file before its script starts, so it imports nothing eagerly.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainwreck.errors import InputError
    from trainwreck.report.api import diagnose
    from trainwreck.watching.api import watch

__version__ = "0.1.0"
__all__ = ["InputError", "diagnose", "watch"]

_HOMES = {"InputError": "errors", "diagnose": "report.api", "watch": "watching.api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainwreck' has no attribute {name!r}")
    return getattr(import_module(f"trainwreck.{_HOMES[name]}"), name)
