import pytest

from logitline_protocol.codec import ProtocolError, decode_command, decode_reply, encode
from logitline_protocol.dispatch import Dispatcher
from logitline_protocol.fake import FakeModel, adapter_digest, loaded_fingerprint
from logitline_protocol.fake.engine import FakeEngine


class Bench:
    """A dispatcher with the connections "a" and "b", spoken to in text."""

    def __init__(self, features="exact,flush,load", *aside):
        ready = f"READY 1 slots=2 ctx=99 vocab=49152 logprobs=all features={features} fingerprint=fa4e0000"
        self.engine = FakeEngine(decode_reply(ready))
        self.dispatcher = Dispatcher(self.engine, *aside)
        self.say("a", "HELLO 1")
        self.say("b", "HELLO 1")
        assert self.run() == {"a": [ready], "b": [ready]}

    def say(self, connection, *lines):
        for line in lines:
            try:
                self.dispatcher.handle(connection, decode_command(line))
            except ProtocolError as error:
                self.dispatcher.handle(connection, error)

    def heard(self):
        return {key: list(map(encode, lines)) for key, lines in self.dispatcher.take_replies().items()}

    def run(self):
        while self.dispatcher.busy:
            self.dispatcher.advance()
        return self.heard()


def answer(line, fingerprint="fa4e0000"):
    return list(map(encode, FakeModel(fingerprint).lines(decode_command(line))))


@pytest.fixture
def bench():
    return Bench()


def test_two_routers_may_use_the_same_slot_number(bench):
    bench.say("a", "BGEN 1 3 5")
    bench.say("b", "BGEN 1 3 6", "BGEN 2 3 7", "STOP 1")
    assert bench.run() == {
        "a": answer("BGEN 1 3 5"),
        "b": ["DONE 1 cancel generated=0 cached=0", *answer("BGEN 2 3 7")],
    }


def test_stop_is_ignored_once_the_slot_has_ended(bench):
    bench.say("a", "BGEN 1 1 5")
    bench.run()
    bench.say("a", "STOP 1", "STOP 99")
    assert bench.run() == {}


def test_a_bad_bgen_costs_only_its_slot(bench):
    bench.say("a", "BGEN 1 1 colour=red 5", "BGEN 2 1 49152", "BGEN 3 1 5")
    first, second, *rest = bench.run()["a"]
    assert first == "ERR 1 invalid unknown key 'colour'"
    assert second.startswith("ERR 2 invalid prompt:")
    assert rest == answer("BGEN 3 1 5")


@pytest.mark.parametrize("line", ["nonsense", "BGEN x 1 5", "BGEN 1 1 5", "BGEN 1 1 colour=red 5", "HELLO 2"])
def test_a_router_that_breaks_the_protocol_is_dismissed_alone(bench, line):
    bench.say("b", "BGEN 1 3 6")
    bench.say("a", "BGEN 1 3 5", line, "BGEN 2 1 5")
    heard = bench.run()
    assert [line.split()[0] for line in heard["a"]] == ["BYE"]
    assert heard["b"] == answer("BGEN 1 3 6")


def test_hello_must_come_first(bench):
    bench.say("c", "BGEN 1 1 5")
    assert bench.run() == {"c": ["BYE HELLO must come first"]}


def test_the_slots_of_a_lost_router_are_cancelled(bench):
    bench.say("a", *(f"BGEN {slot} 90 5" for slot in range(3)))
    bench.dispatcher.advance()
    bench.heard()
    bench.dispatcher.forget("a")
    assert bench.run() == {}
    assert bench.engine.status().steps == 2


def test_load_waits_for_open_slots_and_holds_new_ones(bench, tmp_path):
    bench.say("a", "BGEN 1 3 5", f"LOAD 9 model={tmp_path} weight_version=v2")
    bench.say("b", "BGEN 1 3 5", "BGEN 2 1 fingerprint=fa4e0000 5", "BGEN 3 1 5", "STOP 3")
    assert bench.dispatcher.status().waiting == 3
    heard, fingerprint = bench.run(), loaded_fingerprint(str(tmp_path))
    ready = encode(bench.engine.ready)
    assert f"fingerprint={fingerprint}" in ready and "weight_version=v2" in ready
    assert heard["a"] == [*answer("BGEN 1 3 5"), ready, "OK 9"]
    assert heard["b"] == [
        "DONE 3 cancel generated=0 cached=0",
        ready,
        f"ERR 2 version this engine's fingerprint is {fingerprint}",
        *answer("BGEN 1 3 5", fingerprint),
    ]


def test_a_failed_load_keeps_the_old_weights(bench):
    bench.say("a", "LOAD 9 model=/no/such/model weight_version=v2", "BGEN 1 3 5")
    assert bench.run() == {"a": ["FAIL 9 /no/such/model does not exist", *answer("BGEN 1 3 5")]}


def test_flush_and_load_fail_without_their_feature():
    bench = Bench(features="exact")
    bench.say("a", "FLUSH 1", "LOAD 2 model=/ weight_version=v2")
    assert [line[:6] for line in bench.run()["a"]] == ["FAIL 1", "FAIL 2"]


def test_the_cache_is_shared_under_one_salt_until_a_flush(bench):
    def cached(keys=""):
        bench.say("a", f"BGEN 1 0 {keys} {','.join(map(str, range(40)))}")
        return decode_reply(bench.run()["a"][-1]).cached

    assert [cached(), cached(), cached("salt=other")] == [0, 32, 0]
    bench.say("a", f"BGEN 2 9 {','.join(map(str, range(20)))}")
    bench.dispatcher.advance()
    bench.say("a", "STOP 2")
    assert bench.run()["a"][-1] == "DONE 2 cancel generated=1 cached=16"
    bench.say("a", "FLUSH 1")
    assert bench.run() == {"a": ["OK 1"]}
    assert cached() == 0


def test_draining_answers_all_that_is_open(bench):
    bench.say("a", "BGEN 1 3 5", "LOAD 9 model=/ weight_version=v2", "BGEN 2 3 5")
    bench.dispatcher.drain()
    why = "the engine is shutting down"
    assert bench.heard() == {
        "a": [f"ERR 1 draining {why}", f"ERR 2 draining {why}", f"FAIL 9 {why}", f"BYE {why}"],
        "b": [f"BYE {why}"],
    }


class Reading(Bench):
    """Its readings wait until the test lets them run."""

    def __init__(self):
        self.due = []
        super().__init__("exact,load,adapters,stage", self.due.append)

    def finish_reading(self):
        while self.due:
            self.due.pop(0)()()


@pytest.fixture
def adapter(tmp_path):
    (tmp_path / "adapter").write_bytes(b"weights")
    return tmp_path / "adapter", adapter_digest(b"weights")


def test_slots_run_while_an_adapter_is_read_and_only_its_connection_can_use_it(adapter):
    bench, (path, digest) = Reading(), adapter
    bench.say("a", f"ATTACH 1 path={path}", f"ATTACH 2 path={path}.absent", "BGEN 1 3 5")
    assert bench.run() == {"a": answer("BGEN 1 3 5")}
    bench.finish_reading()
    attached, failed = bench.heard()["a"]
    assert (attached, failed[:18]) == (f"OK 1 adapter={digest}", "FAIL 2 cannot read")
    begin = f"BGEN 2 3 adapter={digest} 5"
    bench.say("a", begin)
    bench.say("b", begin)
    assert bench.run() == {"a": answer(begin), "b": ["ERR 2 invalid adapter: it is not attached"]}
    assert answer(begin) != answer("BGEN 2 3 5")


@pytest.mark.parametrize(
    "leave", [lambda b, digest: b.say("b", f"DETACH {digest}"), lambda b, _: b.dispatcher.forget("b")]
)
def test_an_adapter_stays_while_a_connection_holds_it_or_a_slot_uses_it(adapter, leave):
    bench, (path, digest) = Bench("adapters"), adapter
    for connection in "ab":
        bench.say(connection, f"ATTACH 1 path={path}")
    bench.say("a", f"DETACH {digest}", f"DETACH {digest}")
    bench.say("b", f"BGEN 1 3 adapter={digest} 5")
    bench.dispatcher.advance()
    leave(bench, digest)
    assert bench.engine.adapters == {digest}
    bench.run()
    assert bench.engine.adapters == set()


def test_an_adapter_that_is_read_for_a_lost_router_is_not_kept(adapter):
    bench = Reading()
    bench.say("a", f"ATTACH 1 path={adapter[0]}")
    bench.dispatcher.forget("a")
    bench.finish_reading()
    assert (bench.run(), bench.engine.adapters) == ({}, set())


@pytest.mark.parametrize(
    ("between", "version", "reads_again"),
    [([], "1", False), ([], "2", True), (["STAGE 9"], "1", True)],
    ids=["equal keys", "another version", "dropped"],
)
def test_a_load_takes_what_was_staged_under_its_keys(tmp_path, between, version, reads_again):
    bench, weights = Reading(), tmp_path / "weights"
    weights.write_bytes(b"1")
    bench.say("a", f"STAGE 1 model={weights} weight_version=1", "BGEN 1 3 5")
    assert bench.run() == {"a": answer("BGEN 1 3 5")}
    bench.say("a", *between)
    bench.finish_reading()
    weights.write_bytes(b"12")
    bench.say("a", f"LOAD 2 model={weights} weight_version={version}")
    assert bench.run()["a"][-1] == "OK 2"
    assert bench.engine.ready.fingerprint == loaded_fingerprint(str(weights), 2 if reads_again else 1)


def test_a_load_waits_for_a_reading_and_says_that_it_is_loading(tmp_path):
    bench = Reading()
    bench.say("a", f"STAGE 1 model={tmp_path} weight_version=1", f"LOAD 2 model={tmp_path} weight_version=1")
    assert (bench.run(), bench.dispatcher.status().loading) == ({}, 1)
    bench.finish_reading()
    assert [line.split()[0] for line in bench.run()["a"]] == ["OK", "READY", "OK"]


def test_a_switch_does_not_wait_for_an_adapter(tmp_path, adapter):
    bench, keys = Reading(), f"model={tmp_path} weight_version=1"
    bench.say("a", f"STAGE 1 {keys}")
    bench.finish_reading()
    bench.say("a", f"ATTACH 2 path={adapter[0]}", f"LOAD 3 {keys}")
    assert bench.run()["a"][-1] == "OK 3"
