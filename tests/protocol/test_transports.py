"""Real sockets, pipes and processes."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, contextmanager

import pytest
import zmq

from logitline_protocol.codec import ProtocolError
from logitline_protocol.fake import FINGERPRINT, VOCAB, FakeModel
from logitline_protocol.fake.engine import FakeEngine
from logitline_protocol.host import Host
from logitline_protocol.lines import Begin, Bye, Error, Hello, Params, Ping, Pong, Ready, Token
from logitline_protocol.links import KEY_VARIABLE, LinkClosed, StdioLink, ZmqLink
from logitline_protocol.options import SetupError, bind_address
from logitline_protocol.slot import SlotState
from logitline_protocol.transport.curve import key_pair
from logitline_protocol.transport.zmq_listener import ZmqListener

FAKE = [sys.executable, "-m", "logitline_protocol.fake"]
READY = Ready(slots=8, ctx=10**6, vocab=VOCAB, logprobs="all", max_top=100, fingerprint=FINGERPRINT)
SHORT = Begin(3, 4, [5, 6], Params(logprobs=100))
ENDLESS = Begin(4, 10**5, [5, 6])
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


@contextmanager
def hosted(engine=None, **options):
    """An engine in a thread, and its address."""
    listener = ZmqListener("tcp://127.0.0.1:0", **options)
    host = Host(engine or FakeEngine(READY, step_delay=0.001), listener)
    thread = threading.Thread(target=host.run)
    thread.start()
    try:
        yield listener.address
    finally:
        host.shut_down()
        thread.join()


@pytest.fixture
async def spawn():
    """Starts a fake engine process, and returns it with a link that has had its READY."""
    started = []
    folder = tempfile.TemporaryDirectory()  # pytest's may be too long for a socket's path

    async def start(transport, *flags):
        address = f"ipc://{folder.name}/{len(started)}" if transport == "ipc" else "stdio"
        process = await asyncio.create_subprocess_exec(
            *FAKE, "--listen", address, "--ctx", "1000000", *flags, **PIPES
        )
        link = ZmqLink(address) if transport == "ipc" else StdioLink(process.stdout, process.stdin)
        started.append((process, link))
        return process, await greet(link)

    yield start
    for process, link in started:
        link.close()
        if process.returncode is None:
            process.kill()
        await process.communicate()
    folder.cleanup()


async def receive(link):
    return await asyncio.wait_for(link.receive(), 30)


async def greet(link):
    link.send([Hello()])
    assert isinstance((await receive(link))[0], Ready)
    return link


async def ask(link, begin):
    link.send([begin])
    state, lines = SlotState(begin), []
    while not state.ended:
        for line in await receive(link):
            state.accept(line)
            lines.append(line)
    return lines


async def read_to_end(link):
    lines = []
    with pytest.raises(LinkClosed):
        while True:
            lines += await receive(link)
    return lines


async def status(link):
    link.send([Ping(1)])
    [pong] = await receive(link)
    assert isinstance(pong, Pong)
    return pong.status


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("transport", ["ipc", "stdio"])
async def test_an_engine_serves_until_sigterm_and_then_hands_its_slots_back(spawn, transport):
    process, link = await spawn(transport, "--step-delay", "0.001")
    assert await ask(link, SHORT) == FakeModel().lines(SHORT)
    link.send([ENDLESS])
    await receive(link)
    process.terminate()
    *_, error, bye = await read_to_end(link)
    assert (type(error), error.slot, error.code, type(bye)) == (Error, 4, "draining", Bye)
    assert await process.wait() == 0


@pytest.mark.parametrize("transport", ["ipc", "stdio"])
async def test_a_death_is_noticed_after_the_lines_that_came_before_it(spawn, transport):
    process, link = await spawn(transport, "--fault", "die", "--fault-after", "3")
    link.send([SHORT])
    assert await read_to_end(link) == FakeModel().lines(SHORT)[:3]
    assert await process.wait() == -signal.SIGKILL
    link.send([Ping(1)])


@pytest.mark.parametrize("transport", ["ipc", "stdio"])
async def test_a_stuck_engine_answers_ping_and_exits_with_its_stdin(spawn, transport):
    process, link = await spawn(transport, "--fault", "stall", "--fault-after", "1", "--exit-with-stdin")
    link.send([ENDLESS])
    await receive(link)
    assert [(await status(link)).steps for _ in range(3)] == [1, 1, 1]
    process.stdin.close()
    assert await asyncio.wait_for(process.wait(), 30) == 0


@pytest.mark.parametrize("fault", ["no-lp", "gap", "double-done", "garbage"])
async def test_each_fault_is_a_protocol_error_and_can_be_had_once(spawn, fault, tmp_path):
    _, link = await spawn("stdio", "--fault", fault, "--fault-once", str(tmp_path / "spent"))
    with pytest.raises(ProtocolError):
        await ask(link, Begin(1, 1, [5], Params(logprobs=0)))
    assert await ask(link, SHORT) == FakeModel().lines(SHORT)


async def test_a_poison_id_kills_the_engine(spawn):
    _, link = await spawn("stdio", "--poison", "9")
    await ask(link, SHORT)
    link.send([Begin(5, 1, [8, 9])])
    assert await read_to_end(link) == []


def test_piped_commands_run_to_their_end_and_nothing_else_reaches_stdout():
    noisy = "import os, runpy, time; time.sleep = lambda _: (print('noise'), os.write(1, b'noise'));"
    command = [
        sys.executable,
        "-c",
        noisy + "runpy.run_module('logitline_protocol.fake', run_name='__main__')",
    ]
    result = subprocess.run(
        command, input="HELLO 1\r\n\nBGEN 7 2 5", capture_output=True, text=True, timeout=60
    )
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["READY", "T", "T", "DONE"]
    assert (result.returncode, result.stderr.count("noise")) == (0, 2)


async def test_requests_that_come_together_share_a_step_and_a_message():
    with hosted() as address, closing(await greet(ZmqLink(address))) as link:
        link.send([Begin(slot, 1, [slot]) for slot in range(8)])
        assert [line.slot for line in await receive(link) if isinstance(line, Token)] == list(range(8))


async def test_the_slots_of_a_router_that_has_gone_are_freed_while_another_goes_on():
    engine = FakeEngine(READY, step_delay=0.001, step_tokens=1)
    with hosted(engine, lease=600) as address, closing(await greet(ZmqLink(address))) as other:
        gone = await greet(ZmqLink(address))
        gone.send([Begin(3, 1, [1] * 10**5)])  # a long prefill, in which the engine has nothing to send
        await until(lambda: engine.status().running)
        gone.close()
        assert await ask(other, SHORT) == FakeModel().lines(SHORT)
        await until(lambda: not engine.busy)


async def test_a_silent_router_loses_its_lease():
    engine = FakeEngine(READY, step_delay=0.001)
    with hosted(engine, lease=0.3) as address, closing(ZmqLink(address)) as link:
        link.send([Hello(), ENDLESS])
        while not isinstance(last := (await receive(link))[-1], Bye):
            pass
        assert "nothing came" in last.text
        await until(lambda: not engine.busy)


@pytest.mark.parametrize(
    "messages",
    [[b"c 5\nBGEN 1 9 5\n"], [b"c 0\n", b"c 2\nHELLO 1\n"], [b"c 0\n", b"d 1\nHELLO 1\n"], [b"c 0\n\xff\n"]],
    ids=["meant for an earlier engine", "a gap", "a new id", "not UTF-8"],
)
def test_an_engine_says_bye_to_a_message_out_of_sequence(messages):
    with hosted() as address, zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(address)
        for message in messages:
            socket.send(message)
        while not (body := socket.recv().partition(b"\n")[2]):
            pass
        assert body.startswith(b"BYE")


async def test_a_link_closes_on_a_gap():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.rcvtimeo = 30_000
        socket.bind("tcp://127.0.0.1:0")
        with closing(ZmqLink(socket.last_endpoint.decode())) as link:
            link.send([Hello()])
            route, message = socket.recv_multipart()
            for number in (0, 2, 1):
                socket.send_multipart([route, b"%b %d\nT 1 %d 5\n" % (message.split()[0], number, number)])
            assert await read_to_end(link) == [Token(1, 0, 5)]


async def test_a_link_to_an_unusable_address_is_closed():
    with pytest.raises(LinkClosed, match="cannot connect"):
        await receive(ZmqLink("pigeon://loft"))


async def test_only_a_router_with_the_key_is_served():
    with hosted(key="right") as address:
        for key in (None, "wrong"):
            with pytest.raises(LinkClosed, match=KEY_VARIABLE):
                await greet(ZmqLink(address, key))
        with closing(await greet(ZmqLink(address, "right"))) as link:
            assert await ask(link, SHORT) == FakeModel().lines(SHORT)


async def test_knowing_the_engines_public_key_is_not_enough(monkeypatch):
    def secure_as_stranger(socket, key):
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = key_pair(key, "engine").public

    monkeypatch.setattr("logitline_protocol.links.secure_router", secure_as_stranger)
    with hosted(key="right") as address, pytest.raises(LinkClosed, match="handshake"):
        await greet(ZmqLink(address, "right"))


def test_key_derivation_gives_the_documented_keys():
    assert key_pair("example", "engine").public == b"x)Qg<RwkxYg^2*pBmRXK}DZwaQY3?]R!0[jf1{BR"
    assert key_pair("example", "router").public == b"^Tyqiid14<nZl5(x^bC.LiD[)X:TV3O7wt&Dm@?w"


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]"])
def test_an_address_beyond_loopback_needs_a_key_or_consent(host):
    with pytest.raises(SetupError, match="--allow-unauthenticated"):
        bind_address(f"tcp://{host}:5555", beyond_loopback=False)
    assert bind_address(f"tcp://{host}:5555", beyond_loopback=True) in (
        "tcp://0.0.0.0:5555",
        "tcp://[::]:5555",
    )


def test_a_name_for_loopback_needs_no_key():
    assert bind_address("tcp://localhost:5555", beyond_loopback=False) == "tcp://127.0.0.1:5555"


def test_an_address_that_cannot_be_used_is_one_line_and_exit_code_2():
    with hosted() as busy:
        for address in (busy, "tcp://0.0.0.0:0", "tcp://127.0.0.1", "127.0.0.1:0"):
            environment = os.environ | {KEY_VARIABLE: ""}
            result = subprocess.run([*FAKE, "--listen", address], **PIPES, env=environment, timeout=60)
            assert result.returncode == 2
            assert result.stderr.startswith(b"error: ") and result.stderr.count(b"\n") == 1


def test_an_exception_in_a_step_ends_the_host():
    class Broken(FakeEngine):
        busy = True

        def step(self):
            raise MemoryError

    with pytest.raises(MemoryError):
        Host(Broken(READY), ZmqListener("tcp://127.0.0.1:0")).run()
