"""The examples in docs/protocol.md are true."""

import re
import subprocess
import sys
from pathlib import Path

from logitline_protocol.codec import decode_command, decode_reply
from logitline_protocol.lines import Params
from logitline_protocol.slot import SlotState

PAGE = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def talk(command, lines):
    return subprocess.check_output(command, input="\n".join([*lines, ""]), text=True, timeout=60).splitlines()


def test_the_typed_session_is_what_the_fake_engine_answers():
    lines = block("console").splitlines()[1:]
    typed = [line for line in lines if line.startswith(("HELLO", "BGEN"))]
    answers = talk([sys.executable, "-m", "logitline_protocol.fake"], typed)
    assert answers == [line for line in lines if line not in typed]


def test_the_shell_engine_keeps_the_protocol():
    begin = "BGEN 1 2 seed=3 5,6"
    _, *lines = map(decode_reply, talk(["sh", "-c", block("sh")], ["HELLO 1", begin]))
    state = SlotState(decode_command(begin))
    for line in lines:
        state.accept(line)
    assert state.ended and lines[0].id == 6


def test_every_key_of_bgen_is_described():
    assert [key for key in Params.__struct_fields__ if f"`{key}`" not in PAGE] == []
