"""Misbehaviour on request, put between the host and its listener."""

import os
import signal
import threading
from pathlib import Path
from typing import Literal

from logitline_protocol.codec import encode
from logitline_protocol.fake.engine import FakeEngine
from logitline_protocol.lines import Begin, Fail
from logitline_protocol.transport.listener import Listener, Receiver

Fault = Literal["no-lp", "gap", "double-done", "garbage", "stall", "die", "fail"]

_SLOT_LINES = ("T ", "LP ", "PLP ", "EXP ", "BEAM ", "DONE ", "ERR ")


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


class PoisonedEngine(FakeEngine):
    """Dies when a prompt holds the id `poison`."""

    poison: int | None = None

    def begin(self, request: Begin) -> None:
        if self.poison is not None and self.poison in request.ids[: len(request.ids) - request.params.resume]:
            _die()
        super().begin(request)


class FaultyListener(Listener):
    """Lets `after` slot lines through, and then shows the fault at every chance.

    With `once`, it shows it only if it can create that file, so that of all the processes
    that are given the same path, restarted ones too, one misbehaves one time.
    """

    def __init__(self, inner: Listener, fault: Fault, after: int = 0, once: Path | None = None) -> None:
        self.address = inner.address
        self._inner = inner
        self._fault = fault
        self._grace = after
        self._once = once

    def start(self, receiver: Receiver) -> None:
        self._inner.start(receiver)

    def poll(self) -> None:
        self._inner.poll()

    def drop(self, connection: int) -> None:
        self._inner.drop(connection)

    def close(self) -> None:
        self._inner.close()

    def send(self, connection: int, lines: list[str]) -> None:
        passed: list[str] = []
        for line in lines:
            if self._fault == "fail" and line.startswith("OK ") and not self._grace and self._claim():
                passed.append(encode(Fail(int(line.split()[1]), "it was told to fail")))
                continue
            if not line.startswith(_SLOT_LINES):
                passed.append(line)
                continue
            if self._grace > 0:
                self._grace -= 1
                passed.append(line)
                self._halt_if_due(connection, passed)
            else:
                self._halt_if_due(connection, passed)
                spoiled = self._spoil(line)
                passed += spoiled if spoiled != [line] and self._claim() else [line]
        self._inner.send(connection, passed)

    def _spoil(self, line: str) -> list[str]:
        match self._fault, line.partition(" ")[0]:
            case ("no-lp", "LP") | ("gap", "T" | "PLP"):
                return []
            case "double-done", "DONE":
                return [line, line]
            case "garbage", _:
                return ["this is no line of the protocol", line]
        return [line]

    def _halt_if_due(self, connection: int, passed: list[str]) -> None:
        if self._grace or self._fault not in ("stall", "die") or not self._claim():
            return
        self._inner.send(connection, passed)
        if self._fault == "die":
            self._inner.close()
            _die()
        # Only the engine's thread stops, so PONG goes on with a step count that stands still.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Event().wait()

    def _claim(self) -> bool:
        if self._once is not None:
            try:
                self._once.touch(exist_ok=False)
            except FileExistsError:
                return False
        return True
