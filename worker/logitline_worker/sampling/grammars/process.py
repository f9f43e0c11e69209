"""The grammar processes: a root that has the vocabulary, a fork of it for each grammar, and a fork of that
for each sequence.

A fork is the only true copy of a matcher. llguidance's own copies share the lexer, whose cache decides how
much work a mask takes, and whose errors are for good. It also lets the system bound what llguidance does not.
"""

import json
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

from logitline_worker.sampling.grammars import limits
from logitline_worker.sampling.grammars.channel import Channel, Compiled, Question
from logitline_worker.sampling.grammars.compiler import Compiler
from logitline_worker.sampling.grammars.walk import Walk


def _serve(root: Channel) -> None:
    compiler = Compiler(*json.load(sys.stdin))
    channel, [source_file] = root.fork_on_demand()
    # A grammar that runs out of memory or stack is the client's news, and would fill the worker's log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    with open(source_file) as file:
        kind, source, seconds, with_scout = json.load(file)
    start = _limit_memory()
    try:
        limits.allow_seconds(seconds)
        judge, stand_ins = compiler.compile(kind, source)
        limits.allow_seconds(2 * seconds)
        scout = compiler.compile(kind, source).matcher if with_scout else None
    except ValueError as error:
        channel.send(Compiled(failure=str(error)))
        return
    limits.allow_seconds(0)
    channel.send(Compiled(grown=limits.mapped_bytes() - start))

    channel, _ = channel.fork_on_demand()
    walk = Walk(judge, scout, stand_ins, compiler.size, compiler.end_ids, _limit_memory())
    while True:
        channel.send(walk.answer(channel.receive(Question)))


def _limit_memory() -> int:
    start = limits.mapped_bytes()
    limits.allow_bytes(resource.RLIMIT_AS, start + limits.MEMORY_BYTES)
    return start


if __name__ == "__main__":
    limits.allow_bytes(resource.RLIMIT_CORE, 0)
    limits.allow_bytes(resource.RLIMIT_STACK, limits.STACK_BYTES)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        _serve(Channel(socket.socket(fileno=int(sys.argv[1]))))
    # This waits for all children. Orphans would stay as zombies in a container without an init process.
    with suppress(ChildProcessError):
        os.wait()
    os._exit(0)
