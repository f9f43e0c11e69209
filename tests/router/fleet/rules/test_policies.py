"""The fleet's pure logic."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitline.config.loading import parse_config
from logitline.fleet.replicas.liveness import Liveness
from logitline.fleet.rules.routing import PrefixMemory, prefix_blocks
from logitline.fleet.rules.sequence import TrackedSequence
from logitline.fleet.rules.specs import share_cores, specs_for, within_quota
from logitline.fleet.rules.versions import Versions, WeightVersion
from logitline_protocol.fake import FakeModel
from logitline_protocol.lines import Status
from logitline_protocol.slot import SlotState
from tests.support.fleets import config_of, oracle, request

BOOT, V1, V2 = WeightVersion("m", "default"), WeightVersion("a", "v1"), WeightVersion("b", "v2")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    max_new=st.integers(0, 4),
    logprobs=st.none() | st.integers(0, 1),
    prompt_logprobs=st.none() | st.just(1),
    prompt_start=st.integers(1, 3),
    stop_ids=st.sampled_from([(), (2,)]),
    beams=st.sampled_from([0, 0, 2]),
    seed=st.integers(0, 9),
    deaths=st.lists(st.integers(0, 12), max_size=3),
)
def test_a_sequence_cut_off_anywhere_and_often_delivers_the_undisturbed_lines(
    max_new, beams, deaths, **params
):
    [begin] = request(max_new, allowed=(1, 2, 3), beams=beams if max_new else 0, **params)
    sequence, delivered = TrackedSequence(begin), []
    for lines_before_death in [*deaths, None]:
        remainder = sequence.remainder(7, "")
        state = SlotState(remainder)
        for line in FakeModel().lines(remainder)[:lines_before_death]:
            state.accept(line)
            sequence.take(line, delivered)
        if not sequence.ended and (done := sequence.interrupt()):
            sequence.take(done, delivered)
        if sequence.ended:
            break
    assert delivered == oracle([begin])


@pytest.mark.parametrize(
    ("wanted", "cores", "shares"),
    [
        ([None], 4, [[0, 1, 2, 3]]),
        ([None, None], 5, [[0, 1], [2, 3]]),
        ([1, None], 4, [[0], [1, 2, 3]]),
        ([2, 2], 8, [[0, 1], [2, 3]]),
        ([4, 4], 4, [[0, 1], [2, 3]]),
        ([None, 2, None], 2, [[0], [1], [0]]),
    ],
)
def test_workers_share_a_core_only_with_one_thread_each(wanted, cores, shares):
    assert share_cores(wanted, range(cores)) == shares


def worker_flags(**group):
    config = parse_config({"model": "m", "replicas": [group]})
    return [" ".join(spec.command[4:]) for spec in specs_for(config, [4, 5, 6, 7], {})]


def test_local_workers_get_their_cores_or_their_gpu():
    assert worker_flags() == worker_flags(device="auto") == ["m"]
    assert worker_flags(count=2, slots=8) == [f"--threads=2 --cpus={c} --slots=8 m" for c in ("4,5", "6,7")]
    assert worker_flags(gpus=[3, 1]) == ["--device=cuda:3 m", "--device=cuda:1 m"]
    assert worker_flags(gpus=[3, 1, 0, 2], tensor_parallel=2) == [
        f"--device=cuda:{gpus} --tensor-parallel=2 --lease-seconds=10.0 m" for gpus in ("3,1", "0,2")
    ]
    assert worker_flags(device="cuda", dtype="float32") == ["--device=cuda:0 --dtype=float32 m"]


def test_with_fixed_threads_a_higher_count_keeps_the_running_workers():
    assert worker_flags(count=2, threads=2)[:1] == worker_flags(count=1, threads=2)


def test_a_prefix_is_known_up_to_its_first_difference_and_only_under_its_salt():
    def blocks(prompt, salt=""):
        return prefix_blocks(request(prompt=prompt, salt=salt)[0])

    memory = PrefixMemory()
    memory.remember(blocks(range(100)))
    assert memory.known_tokens(blocks(range(200))) == 96
    assert memory.known_tokens(blocks([*range(40), 0, *range(41, 100)])) == 32
    assert memory.known_tokens(blocks(range(100), salt="other")) == 0


@pytest.mark.parametrize(
    ("status", "has_slots", "verdict"),
    [
        (lambda second: None, False, "it has not answered for 2 s"),
        (lambda second: Status(steps=7), True, "it has finished no step for 3 s"),
        (lambda second: Status(steps=7), False, None),
        (lambda second: Status(steps=second), True, None),
        (lambda second: Status(steps=7, loading=1), True, None),
    ],
)
def test_only_silence_or_standing_still_with_work_is_a_hang(status, has_slots, verdict):
    liveness = Liveness()
    for second in range(10):
        if pong := status(second):
            liveness.heard()
            liveness.ponged(pong)
        last = liveness.tick(1, has_slots=has_slots, lease=2, stall=3)
    assert last == verdict


def test_another_routers_update_and_its_rollback_are_followed():
    versions = Versions()
    versions.joined(BOOT, current_is_served=False)
    versions.changed(BOOT, V1)
    assert versions.current == V1 and versions.is_outdated(BOOT)
    versions.changed(V1, BOOT)
    assert versions.current == BOOT and versions.is_outdated(V1)
    versions.joined(same_model := WeightVersion("/models/m", "default"), current_is_served=True)
    assert not versions.is_outdated(same_model)


def test_a_late_catch_up_by_another_router_is_no_update():
    versions = Versions()
    versions.updated(V1)
    versions.updated(V2)
    versions.changed(BOOT, V1)
    assert versions.current == V2


def test_a_router_that_missed_an_update_adopts_it_but_not_a_version_that_it_has_left():
    versions = Versions()
    versions.updated(V1)
    assert not versions.joined(V2, current_is_served=False)
    assert versions.joined(V1, current_is_served=False)
    assert versions.current == V2 and versions.is_outdated(BOOT) and versions.is_outdated(V1)


def test_a_new_router_that_finds_two_versions_overwrites_neither():
    versions = Versions()
    versions.joined(V1, current_is_served=False)
    versions.joined(V2, current_is_served=True)
    assert [versions.is_outdated(weights) for weights in (V1, V2, BOOT)] == [False, False, True]


@pytest.mark.parametrize(
    ("groups", "threads"),
    [
        ([{"count": 2}], [2, 2]),
        ([{"count": 8}], [1] * 8),
        ([{"threads": 3}, {}], [3, 2]),
        ([{"threads": 9}], [9]),
    ],
)
def test_a_cpu_quota_limits_default_threads_and_leaves_the_cores(groups, threads):
    wanted = specs_for(config_of(*groups), range(16), {})
    limited = within_quota(wanted, 5)
    assert [spec.cpus for spec in limited] == [spec.cpus for spec in wanted]
    assert all(f"--threads={count}" in spec.command for spec, count in zip(limited, threads, strict=True))
