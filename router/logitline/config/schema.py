"""Every key of the config file. docs/config.md describes them."""

import re
from datetime import date
from typing import Annotated, Literal

from msgspec import Meta, Struct, field, structs

from logitline.limits import Limits, Positive
from logitline_protocol.lines import Feature, LogprobSupport, Mode

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Text = Annotated[str, Meta(min_length=1)]
# A name or a path that goes to workers and into logs.
OneLine = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]*$(?!\n)")]
PauseName = Literal["hold", "wait", "abort", "keep"]
ExpertsForm = Literal["vllm", "prime-rl"]

_HOST_AND_PORT = r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})"
_WORKER_KEYS = (
    "threads",
    "kv_tokens",
    "step_tokens",
    "speculation",
    "draft_model",
    "device",
    "gpus",
    "dtype",
    "tensor_parallel",
)


class ReplicaGroup(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One [[replicas]] table: local workers, unless it has a `command`, an `address` or a `dns` name."""

    command: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    address: str | None = None
    dns: str | None = None
    count: Annotated[int, Meta(ge=0, le=1024)] | None = None

    # How local workers are started.
    threads: Positive | None = None
    kv_tokens: Positive | None = None
    step_tokens: Positive | None = None
    speculation: bool | None = None
    draft_model: OneLine | None = None
    device: Literal["auto", "cpu", "cuda"] | None = None
    gpus: Annotated[tuple[Count, ...], Meta(min_length=1)] | None = None
    dtype: Literal["float32", "int16", "bfloat16", "float16"] | None = None
    tensor_parallel: Annotated[int, Meta(ge=1, le=256)] | None = None

    # These narrow what any replica declares. Local workers are also started with the first two.
    slots: Count | None = None
    context: Positive | None = None
    logprobs: LogprobSupport | None = None
    max_top: Count | None = None
    features: frozenset[Feature] | None = None

    def __post_init__(self) -> None:
        sources = self._given("command", "address", "dns")
        if len(sources) > 1:
            raise ValueError(f"`{sources[0]}` and `{sources[1]}` need a [[replicas]] table each")
        if sources and (misplaced := self._given(*_WORKER_KEYS)):
            raise ValueError(f"`{misplaced[0]}` is for local workers, and cannot go with `{sources[0]}`")
        if self.count is not None and (counted := self._given("address", "dns", "gpus")):
            raise ValueError(f"`count` cannot go with `{counted[0]}`, which decides the number of replicas")
        if self.draft_model and self.speculation is False:
            raise ValueError("`draft_model` cannot go with `speculation = false`")
        if self.gpus and self.device == "cpu":
            raise ValueError('`gpus` cannot go with `device = "cpu"`')
        if self.gpus and len(set(self.gpus)) < len(self.gpus):
            raise ValueError("`gpus` lists a GPU twice")
        if self.gpus and len(self.gpus) % self.ranks:
            raise ValueError(f"`gpus` must list {self.ranks} for each replica, as `tensor_parallel` says")
        if self.address is not None and not (
            re.fullmatch("ipc://.+", self.address) or _has_port(f"tcp://{_HOST_AND_PORT}", self.address)
        ):
            raise ValueError(f"`address` must be tcp://HOST:PORT or ipc://PATH, not {self.address!r}")
        if self.dns is not None and not _has_port(_HOST_AND_PORT, self.dns):
            raise ValueError(f"`dns` must be NAME:PORT, not {self.dns!r}")

    def _given(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) is not None]

    @property
    def is_local(self) -> bool:
        return not self._given("command", "address", "dns")

    @property
    def ranks(self) -> int:
        """The processes of each local worker."""
        return self.tensor_parallel or 1

    @property
    def size(self) -> int:
        """How many replicas the router starts for this group."""
        if self.address or self.dns:
            return 0
        if self.gpus:
            return len(self.gpus) // self.ranks
        return 1 if self.count is None else self.count


class FleetSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The [fleet] table."""

    routing: Literal["prefix", "least_loaded"] = "prefix"
    max_queued_requests: Count = 4096
    max_queued_tokens: Count = 8_388_608
    max_unread_lines: Positive = 16_384
    start_seconds: Seconds = 1800.0
    lease_seconds: Seconds = 10.0
    stall_seconds: Seconds = 120.0
    replica_wait_seconds: Seconds = 60.0
    drain_seconds: Seconds = 60.0
    dns_seconds: Seconds = 5.0


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Text = DEFAULT_MODEL
    revision: Text | None = None
    tokenizer: Text | None = None
    served_model_name: Text | Annotated[tuple[Text, ...], Meta(min_length=1)] | None = None
    host: Text = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8000
    api_key: Text | None = None
    admin_key: Text | None = None
    worker_key: Text | None = None
    logprobs_mode: Mode | None = None  # None leaves each dialect its own default
    sampling_defaults: Literal["openai", "model"] = "openai"
    response_template: Text | None = None
    separate_reasoning: bool | None = None
    template_date: date | None = None
    debias: bool = False
    pause_mode: PauseName | None = None  # None leaves each route its own default
    routed_experts: ExpertsForm | None = None
    limits: Limits = field(default_factory=Limits)
    processors: dict[str, Text] = {}
    lora: dict[OneLine, OneLine] = {}
    fleet: FleetSettings = FleetSettings()
    replicas: tuple[ReplicaGroup, ...] = (ReplicaGroup(),)

    def __post_init__(self) -> None:
        if not any(group.size or group.address or group.dns for group in self.replicas):
            raise ValueError("`replicas` must describe at least one replica")
        for name in self.processors:
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                raise ValueError(f"the processor name {name!r} may have only letters, digits, _, . and -")
        # Under the first served name, an adapter is the default of requests.
        if taken := self.lora.keys() & {self.model, *self.model_names[1:]}:
            raise ValueError(f"the adapter {min(taken)!r} has a name of the model: give it another")

    @property
    def model_names(self) -> tuple[str, ...]:
        """The first is that of a request that names none."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else names

    def __repr__(self) -> str:
        # Tracebacks and debuggers print this, so it leaves the keys out.
        shown = {name: value for name, value in structs.asdict(self).items() if not name.endswith("_key")}
        return f"Config({shown})"


def _has_port(pattern: str, text: str) -> bool:
    match = re.fullmatch(pattern, text)
    return match is not None and 0 < int(match["port"]) < 65_536
