"""The router's core and its workers, inside the caller's own program."""

from logitline.engine.engine import Engine

__all__ = ["Engine"]
