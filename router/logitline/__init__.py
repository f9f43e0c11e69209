"""The public face of logitline: command line, HTTP APIs, fleet and the offline Engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from logitline.engine import Engine
    from logitline.errors import RequestError, StartupError
    from logitline.processors import CustomLogitProcessor

__all__ = ["CustomLogitProcessor", "Engine", "RequestError", "StartupError"]

_HOMES = {
    "CustomLogitProcessor": "processors",
    "Engine": "engine",
    "RequestError": "errors",
    "StartupError": "errors",
}


def __getattr__(name: str) -> Any:
    # Engine is slow to import, and `logitline --help` must not wait for it.
    if name not in _HOMES:
        raise AttributeError(f"module 'logitline' has no attribute {name!r}")
    return getattr(import_module(f"logitline.{_HOMES[name]}"), name)
