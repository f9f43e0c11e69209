"""`logitline fake-engine` in half the time to start, which counts since the tests start hundreds.

Typer would load pydantic to parse the flags. The tests of the protocol run the command itself.
"""

import argparse
from functools import partial
from typing import get_type_hints

import msgspec

from logitline_protocol.fake.cli import fake_engine


def parsed(kind, text):
    return msgspec.convert(text, kind, strict=False, dec_hook=lambda custom, value: custom(value))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS, allow_abbrev=False)
    for name, kind in get_type_hints(fake_engine).items():
        if name != "return":
            how = {"action": "store_true"} if kind is bool else {"type": partial(parsed, kind)}
            parser.add_argument("--" + name.replace("_", "-"), **how)
    fake_engine(**vars(parser.parse_args()))
