"""A child process of the router: its start by exec, its messages and its end."""

import asyncio
import codecs
import contextlib
import os
import pty
import re
import signal
import sys
import termios
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from typing import Self

from logitline.config.loading import KEY_VARIABLES

# On a terminal, a line may start with what erased a progress bar.
_LINE_START = r"(?:^|(?<=\r))(?:\x1b\[[\d;?]*\w)*"
_FATAL_LINE = re.compile(rf"{_LINE_START}error: (.*?)\r?\n", re.MULTILINE)
_PERHAPS_FATAL = re.compile(rf"{_LINE_START}e.*\Z", re.MULTILINE)
_PATIENCE = 5.0  # seconds between SIGTERM and SIGKILL
_LONGEST_LINE = 2**26


class Child:
    """Its stdin stays open as long as the router lives, which is how an engine knows when to go."""

    def __init__(self, process: Process, messages: int) -> None:
        self.process = process
        self.starting = True
        self._fatal: str | None = None
        self._unfinished = ""
        self._messages = messages
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        os.set_blocking(messages, False)
        asyncio.get_running_loop().add_reader(messages, self._relay)

    @classmethod
    async def start(cls, command: Sequence[str], *, talks_on_stdout: bool) -> Self:
        ours, theirs = _message_channel()
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=PIPE,
                stdout=PIPE if talks_on_stdout else theirs,
                stderr=theirs,
                env={name: value for name, value in os.environ.items() if name not in KEY_VARIABLES.values()},
                start_new_session=True,  # Ctrl-C reaches only the router, which first finishes its requests
                limit=_LONGEST_LINE,
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        return cls(process, ours)

    async def exit_reason(self) -> str:
        code = await self.process.wait()
        while self._relay():
            pass
        if self._fatal is not None:
            return self._fatal
        return f"it was ended by signal {-code}" if code < 0 else f"it exited with code {code}"

    async def stop(self, *, gently: bool) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()
        try:
            if gently and self.process.returncode is None:
                self._signal(signal.SIGTERM)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.process.wait(), _PATIENCE)
        finally:
            self._signal(signal.SIGKILL)  # also whatever a wrapper script has left in the group
            asyncio.get_running_loop().remove_reader(self._messages)
            os.close(self._messages)
        await self.process.wait()

    def _signal(self, number: signal.Signals) -> None:
        # macOS denies permission where a group has only zombies left.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def _relay(self) -> bool:
        """Pass on what the child wrote, except why it cannot start: that becomes the router's own error."""
        try:
            chunk = os.read(self._messages, 65_536)
        except BlockingIOError:
            return False
        except OSError:  # the end of a terminal's output
            chunk = b""
        text, self._unfinished = self._unfinished + self._decoder.decode(chunk), ""
        if not chunk:
            asyncio.get_running_loop().remove_reader(self._messages)
        elif self.starting:
            if fatal := _FATAL_LINE.search(text):
                self._fatal = fatal[1]
                text = text[: fatal.start()] + text[fatal.end() :]
            if unfinished := _PERHAPS_FATAL.search(text):
                text, self._unfinished = text[: unfinished.start()], unfinished[0]
        with contextlib.suppress(OSError, ValueError):  # nobody reads our stderr any more
            print(text, end="", file=sys.stderr, flush=True)
        return bool(chunk)


def _message_channel() -> tuple[int, int]:
    """A terminal if we have one ourselves, because download bars are drawn on nothing else."""
    if not os.isatty(2):
        return os.pipe()
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, termios.tcgetwinsize(2))
    return ours, theirs
