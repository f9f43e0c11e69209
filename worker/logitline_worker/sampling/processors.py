"""Custom logit processors: classes that the operator registered by name when the worker started."""

import importlib
import json
import marshal
import pickle
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_protocol.shared import derived
from logitline_worker.sampling.pick import SlotError

ProcessorClass = Callable[[], Callable[[Tensor, list[dict[str, Any]]], Tensor]]


class RequestIds(NamedTuple):
    """What a processor finds under "__req__", with SGLang's names."""

    origin_input_ids: list[int]
    output_ids: list[int]


def load_processors(specs: Mapping[str, str]) -> dict[str, ProcessorClass]:
    """A spec is module:Class, file.py:Class, or a file.pickle that holds a class."""
    classes = {}
    for name, spec in specs.items():
        place, _, attribute = spec.rpartition(":")
        try:
            if spec.endswith(".pickle"):
                classes[name] = pickle.loads(Path(spec).read_bytes())
            elif place.endswith(".py"):
                classes[name] = runpy.run_path(place)[attribute]
            else:
                # Last, so that a file in the working folder cannot stand in for a library.
                sys.path.append(str(Path.cwd()))
                classes[name] = getattr(importlib.import_module(place), attribute)
            if not callable(classes[name]()):
                raise TypeError("its instances cannot be called")
        except Exception as error:  # the operator's own code runs here
            raise LoadError(f"the processor {name} cannot be loaded from {spec}: {error!r}") from None
    return classes


class BoundProcessor:
    """Each call gets a new instance and its own copies, so no state can pass between rows or steps."""

    def __init__(self, name: str, processor: ProcessorClass, params: str) -> None:
        self._name, self._processor, self._params = name, processor, params or "{}"

    def __call__(self, prompt: list[int], output: list[int], logits: Tensor) -> Tensor:
        try:
            params = marshal.loads(derived(self._params, _parsed))
            params["__req__"] = RequestIds(list(prompt), list(output))
            result = self._processor()(logits[None].clone(), [params])
        except (Exception, SystemExit) as error:
            raise self._failure(f"raised {type(error).__name__}: {error}") from None
        if not isinstance(result, Tensor) or not result.is_floating_point():
            raise self._failure(
                f"returned {getattr(result, 'dtype', type(result).__name__)}, not a float tensor"
            )
        if result.shape != (1, len(logits)):
            raise self._failure(f"returned the shape {list(result.shape)}, not [1, {len(logits)}]")
        try:
            row = torch.empty_like(logits).copy_(result.detach()[0])
        except RuntimeError as error:
            raise self._failure(f"returned a tensor that cannot be read: {error}") from None
        if not torch.all(row < torch.inf):
            raise self._failure("returned NaN or +inf")
        return row

    def _failure(self, what: str) -> SlotError:
        return SlotError("processor", f"the processor {self._name} {what[:500]}")


def _parsed(text: str) -> bytes:
    """In the form that is quickest to make copies from."""
    return marshal.dumps(json.loads(text))
