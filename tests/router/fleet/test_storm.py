"""Everything at once: the fleet's features must also hold in each other's presence."""

import asyncio
import contextlib
import os
import random
import signal

from logitline.errors import RequestError
from logitline_protocol.fake import FINGERPRINT, loaded_fingerprint
from logitline_protocol.lines import Begin, Done, Params
from tests.support.fleets import comparable, config_of, in_flight, oracle, running_fleet, serving, until
from tests.support.server import fake_engines

SETTINGS = {"max_unread_lines": 6, "drain_seconds": 0.01}


def engines(count):
    return fake_engines("--slots", 3, "--step-delay", 0.001, "--step-tokens", 4, count=count)


def random_request(rng):
    prompts = [[rng.randrange(99) for _ in range(rng.randint(1, 12))] for _ in range(rng.choice([1, 1, 5]))]
    params = {
        "logprobs": rng.choice([None, 1]),
        "prompt_logprobs": rng.choice([None, 0]),
        "beams": rng.choice([0, 0, 0, 2]),
        "stop_ids": (1,),
    }
    params["allowed"] = () if params["beams"] else (1, 2, 3, 4, 5)
    max_new = rng.randint(bool(params["beams"]), 12)
    pairs = [(prompt, choice) for prompt in prompts for choice in range(2)]
    return [
        Begin(slot, max_new, ids, Params(choice=choice, **params)) for slot, (ids, choice) in enumerate(pairs)
    ]


async def check_one_request(fleet, rng, fingerprints):
    begins, lines = random_request(rng), []
    with contextlib.closing(fleet.submit(begins)) as ticket:
        async for more in ticket:
            lines += more
            if (whim := rng.random()) < 0.02:
                return
            elif whim < 0.1:
                ticket.stop(rng.randrange(len(begins)))
            elif whim < 0.3:
                await asyncio.sleep(0.02)
    for begin in begins:
        *body, end = comparable(line for line in lines if line.slot == begin.slot)
        *whole_body, whole_end = oracle([begin], fingerprints[ticket.weight_version])
        assert isinstance(end, Done) and body == whole_body[: len(body)]
        assert end == whole_end or end.reason == "cancel"


async def disturb(fleet, rng, fingerprints, folder):
    for step in range(40):
        await asyncio.sleep(0.08)
        match rng.randrange(6):
            case 0 | 1 if len(replicas := serving(fleet)) > 1:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rng.choice(replicas).pid, rng.choice([signal.SIGKILL, signal.SIGTERM]))
            case 2:
                await fleet.reconfigure(config_of(engines(rng.randint(2, 3)), **SETTINGS))
            case 3:
                (path := folder / f"v{step}").mkdir()
                fingerprints[path.name] = loaded_fingerprint(str(path))
                with contextlib.suppress(RequestError):
                    await fleet.update_weights(str(path), path.name, rng.random() < 0.3)
            case 4:
                fleet.pause()
                await fleet.flush()
                fleet.resume()


async def test_every_reply_is_its_oracles_or_a_cancelled_start_of_it_and_nothing_leaks(tmp_path):
    rng, fingerprints, checked = random.Random(0), {"default": FINGERPRINT}, []

    async def client():
        while not storm.done():
            try:
                checked.append(await check_one_request(fleet, rng, fingerprints))
            except RequestError as error:
                # A reader that had fallen behind can be overtaken by an update.
                assert error.code in ("weights_changed", "replica_failure")

    async with running_fleet(engines(3), **SETTINGS) as fleet, asyncio.timeout(100):
        storm = asyncio.create_task(disturb(fleet, random.Random(1), fingerprints, tmp_path))
        await asyncio.gather(storm, *(client() for _ in range(8)))
        await until(lambda: in_flight(fleet) == 0)
        status = fleet.status()
        assert (status.open_requests, status.queued_requests, status.queued_tokens) == (0, 0, 0)
    assert len(checked) >= 8
