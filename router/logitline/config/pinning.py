"""Turns hub names into commits once, so that the router and all its workers read the same files."""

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
        try:
            model = Files(config.model, config.revision)
            self._tokenizer = config.tokenizer and tokenizer_files(model, config.tokenizer).pinned_name
        except LoadError as error:
            raise StartupError(str(error)) from None
        self._commit = model.commit

    def applied_to(self, config: Config) -> Config:
        """A key that was edited since is left as it is, for the fleet to refuse."""
        pinned = {"revision": self._commit, "tokenizer": self._tokenizer}
        kept = {key: pinned[key] for key in pinned if getattr(config, key) == getattr(self._asked, key)}
        return replace(config, **kept)
