"""Hold what today's code gives to what a release gave. docs/compatibility.md has the rules."""

import hashlib
import json
import os
from pathlib import Path

# record.py sets this to the folder that it fills.
RECORD_VARIABLE = "LOGITLINE_RECORD_INTO"
RECORDING = RECORD_VARIABLE in os.environ
RECORDED = Path(os.environ.get(RECORD_VARIABLE) or Path(__file__).with_name("recorded"))


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def differences(released, today, path=""):
    """An object may gain keys. All else stays, down to its type and the sign of a zero."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            if key in today:
                yield from differences(value, today[key], f"{path}/{key}")
            else:
                yield f"{path}/{key} is gone"
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        for index, pair in enumerate(zip(released, today, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif repr(released) != repr(today):
        yield f"{path} was {released!r:.300} and is {today!r:.300}"


class Pins:
    """One file of recorded values, with a line for each."""

    def __init__(self, topic):
        self._path = RECORDED / f"{topic}.json"

    def hold(self, name, value):
        value = json.loads(json.dumps(value))
        pins = json.loads(self._path.read_text()) if self._path.exists() else {}
        assert RECORDING or name in pins, f"no release has recorded {name!r}: see tests/release/record.py"
        # Recording checks too, so a later release can add to a pin but cannot change it.
        changed = list(differences(pins.get(name, value), value, name))
        assert not changed, "\n".join(["this differs from the release:", *changed[:20]])
        if RECORDING:
            entries = sorted((pins | {name: value}).items())
            lines = [f"{json.dumps(key)}:{json.dumps(pin, separators=(',', ':'))}" for key, pin in entries]
            self._path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
