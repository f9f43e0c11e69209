"""Turns hub names into commits once, so that the router and all its workers read the same files.

A `model` that is an adapter becomes its base here, with that adapter as the default of requests.
"""

from msgspec.structs import replace

from logitline.config.schema import Config
from logitline.errors import StartupError
from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files
from logitline_protocol.tokenizer_files import tokenizer_files


class Pins:
    def __init__(self, config: Config) -> None:
        """Asks the hub, or offline its cache. Raises StartupError."""
        self._asked = config
        self._adapter: str | None = None
        try:
            model = Files(config.model, config.revision)
            self._tokenizer = config.tokenizer and tokenizer_files(model, config.tokenizer).pinned_name
            if base := model.base():
                self._adapter = model.pinned_name
                # A trainer saves the tokenizer and the chat template that it used.
                if not self._tokenizer and model.find("tokenizer.json"):
                    self._tokenizer = model.pinned_name
                model = base
        except LoadError as error:
            raise StartupError(str(error)) from None
        self._model = model

    def applied_to(self, config: Config) -> Config:
        """A key that was edited since is left as it is, for the fleet to refuse. Raises StartupError."""
        pinned = {"revision": self._model.commit, "tokenizer": self._tokenizer}
        kept = {key: pinned[key] for key in pinned if getattr(config, key) == getattr(self._asked, key)}
        config = replace(config, **kept)
        if self._adapter is None or config.model != self._asked.model:
            return config
        names, base = config.model_names, self._model.name
        if taken := config.lora.keys() & {names[0], base}:
            raise StartupError(f"the adapter {min(taken)!r} has a name of the model: give it another")
        if names[0] == base:
            raise StartupError(f"{base} is the name of the adapter's base: give another `served_model_name`")
        return replace(
            config, model=base, served_model_name=names, lora={names[0]: self._adapter, **config.lora}
        )
