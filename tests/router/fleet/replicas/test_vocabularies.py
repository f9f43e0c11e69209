import json

import pytest

from logitline.errors import RequestError
from logitline_protocol.fake.model import VOCAB
from tests.support.fleets import answer, oracle, remote_engine, request, running_fleet, serving, until
from tests.support.server import fake_engines


def checkpoint(folder, **declared):
    folder.mkdir()
    (folder / "ready.json").write_text(json.dumps(declared))
    return str(folder)


async def test_another_tokenizer_is_refused_by_name_and_other_end_ids_are_reported(caplog):
    groups = [
        fake_engines("--tokenizer", "ours", "--end-ids", "2,0"),
        fake_engines(),
        fake_engines("--tokenizer", "ours", "--end-ids", "2,7"),
        fake_engines("--tokenizer", "theirs", "--model", "stranger"),
    ]
    async with running_fleet(*groups) as fleet:
        await fleet.expect_vocab(VOCAB, "ours", (0, 2, VOCAB + 1))
        await until(lambda: fleet.status().replicas[3].problem)
        same, unknown, other_ends, stranger = fleet.status().replicas
        assert serving(fleet) == [same, unknown, other_ends]
        assert "stranger, whose tokenizer" in stranger.problem and stranger.problem in caplog.text
        assert (same.warning, unknown.warning) == (None, None)
        assert "[2, 7], but the router's [0, 2]" in other_ends.warning
        assert caplog.text.count(other_ends.warning) == 1


async def test_an_update_reports_new_end_ids_and_is_undone_for_another_tokenizer(tmp_path):
    async with running_fleet(fake_engines("--tokenizer", "ours", "--end-ids", 2)) as fleet:
        await fleet.expect_vocab(VOCAB, "ours", (2,))
        assert "end ids [5]" in await fleet.update_weights(checkpoint(tmp_path / "a", end_ids=[5]), "v1")
        assert await fleet.update_weights(checkpoint(tmp_path / "b", tokenizer=""), "v2") is None
        before = await answer(fleet, request())
        with pytest.raises(RequestError, match=r"command-0: it serves .*/c, whose tokenizer"):
            await fleet.update_weights(checkpoint(tmp_path / "c", tokenizer="theirs"), "v3")
        assert [(each.weight_version, each.restarts) for each in serving(fleet)] == [("v2", 0)]
        assert await answer(fleet, request()) == before


async def test_a_replica_that_cannot_go_back_is_named_and_replaced(tmp_path):
    async with running_fleet(fake_engines()) as fleet:  # it started from no path
        await fleet.expect_vocab(VOCAB, "ours")
        with pytest.raises(RequestError, match="command-0 could not go back"):
            await fleet.update_weights(checkpoint(tmp_path / "a", tokenizer="theirs"), "v1")
        assert await answer(fleet, request()) == oracle(request())


async def test_another_routers_update_to_another_tokenizer_is_not_followed(tmp_path):
    with remote_engine() as shared:
        group = {"address": shared.address}
        async with running_fleet(group) as other, running_fleet(group, fake_engines()) as fleet:
            await until(lambda: len(serving(fleet)) == 2)
            await fleet.expect_vocab(VOCAB, "ours")
            await other.update_weights(checkpoint(tmp_path / "a", tokenizer="theirs"), "v1")
            await until(lambda: "whose tokenizer" in (fleet.status().replicas[1].problem or ""))
            assert ([each.name for each in serving(fleet)], fleet.weight_version) == (
                ["command-0"],
                "default",
            )
