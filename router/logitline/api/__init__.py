"""The HTTP face of the router."""

from logitline.api.app import create_app, create_runner

__all__ = ["create_app", "create_runner"]
