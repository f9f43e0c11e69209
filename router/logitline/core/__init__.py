"""The router without HTTP: one internal request in, one stream of token events out."""

from logitline.core.service import Service

__all__ = ["Service"]
