"""The settings of a router, and the TOML file that holds them."""

from logitline.config.loading import load_config, with_environment
from logitline.config.schema import DEFAULT_MODEL, Config, FleetSettings, ReplicaGroup

__all__ = ["DEFAULT_MODEL", "Config", "FleetSettings", "ReplicaGroup", "load_config", "with_environment"]
