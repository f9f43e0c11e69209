"""The names that a request can give as its model, and the adapter that each stands for."""

from collections.abc import Collection

from logitline.errors import RequestError
from logitline.fleet import Fleet, unknown_adapter


class Models:
    """An adapter that has the first served name is the default: all served names then stand for it."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    @property
    def default_adapter(self) -> str:
        config = self._fleet.config
        return config.model_names[0] if config.lora and config.model_names[0] in config.lora else ""

    def listed(self) -> list[str]:
        """The default comes first, since clients take that one."""
        config = self._fleet.config
        base = [config.model] if self.default_adapter else []
        return list(dict.fromkeys([*config.model_names, *base, *self._fleet.adapters]))

    def paths(self) -> dict[str, str]:
        return {name: adapter.path for name, adapter in self._fleet.adapters.items()}

    def choose(self, model: str | None, lora_path: str | None = None) -> tuple[str, str]:
        """Gives the name for the reply, and the adapter's, which is empty for the base."""
        config, default = self._fleet.config, self.default_adapter
        names = config.model_names
        if model == config.model:
            name, adapter = model if default or model in names else names[0], ""
        elif model is None or model in names:
            name, adapter = model or names[0], default
        else:
            adapter = self._adapter_in(model)
            if lora_path and lora_path != adapter:
                raise RequestError("`lora_path`: `model` names another adapter.", param="lora_path")
            return model, adapter
        if lora_path and lora_path not in self._adapters():
            raise unknown_adapter(lora_path, "lora_path")
        return name, lora_path or adapter

    async def load(self, name: str, path: str, replace: bool) -> None:
        config = self._fleet.config
        if name in (config.model, *config.model_names) and name != self.default_adapter:
            raise RequestError("`lora_name`: This is a name of the model itself.", param="lora_name")
        await self._fleet.load_adapter(name, path, replace)

    async def unload(self, name: str) -> None:
        if name == self.default_adapter:
            text = "`lora_name`: This adapter is the served model, so it can only be replaced."
            raise RequestError(text, param="lora_name")
        await self._fleet.unload_adapter(name)

    def _adapters(self) -> Collection[str]:
        """While the config's are being read, the fleet answers for them with a 503."""
        fleet = self._fleet
        return fleet.adapters if fleet.healthy else {**fleet.config.lora, **fleet.adapters}

    def _adapter_in(self, model: str) -> str:
        """An adapter's name, or SGLang's BASE:ADAPTER. Either part may have colons of its own."""
        config, adapters = self._fleet.config, self._adapters()
        for prefix in "", *(f"{base}:" for base in (*config.model_names, config.model)):
            if model.startswith(prefix) and (name := model.removeprefix(prefix)) in adapters:
                return name
        raise RequestError(
            f"`model`: this server has `{'`, `'.join(self.listed())[:2000]}`, not `{model[:200]}`.",
            param="model",
            status=404,
            code="model_not_found",
        )
