"""A snapshot of the fleet, as GET /status gives it and `logitline status` prints it."""

from typing import Literal

from msgspec import Struct

from logitline_protocol.lines import LogprobSupport

ReplicaState = Literal["starting", "serving", "loading", "draining", "down"]


class ReplicaStatus(Struct, kw_only=True):
    name: str
    state: ReplicaState
    pid: int | None = None  # of a process that this router started
    restarts: int = 0
    problem: str | None = None  # why it was last lost
    warning: str | None = None  # how its checkpoint differs from the router's, though it may serve

    # What it declares.
    slots: int = 0
    context: int = 0
    logprobs: LogprobSupport | None = None
    fingerprint: str = ""
    weight_version: str = ""

    # This router's sequences.
    in_flight: int = 0
    served: int = 0

    # From its last PONG, so for all routers together.
    running: int = 0
    waiting: int = 0
    pages_used: int = 0
    pages_total: int = 0
    preemptions: int = 0


class AdapterStatus(Struct):
    name: str
    path: str
    digest: str


class FleetStatus(Struct, kw_only=True):
    model: str
    weight_version: str
    healthy: bool
    paused: bool
    open_requests: int
    queued_requests: int
    queued_tokens: int
    replicas: list[ReplicaStatus]
    config_problem: str | None = None  # why the last edit of the config file was not taken
    adapters: list[AdapterStatus] = []
