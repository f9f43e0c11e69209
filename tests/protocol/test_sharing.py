import random
import tracemalloc
from array import array

import pytest

from logitline_protocol.borrowed import Borrowed
from logitline_protocol.codec import BeginError, decode_command, encode
from logitline_protocol.lines import Begin, Params, Share, Unshare
from logitline_protocol.shared import Ids, derived, shared, shared_ids
from logitline_protocol.sharing import Lender

PARAMS = Params(
    bias=shared(tuple((token, token / 7) for token in range(1000))),
    allowed=shared(tuple(range(500))),
    banned=shared(tuple((7,) * (token % 3) + (token,) for token in range(500))),
    grammar_kind="regex",
    grammar=shared("@0 é|" * 100),
    salt="@0",
)


def receive(lines, borrowed):
    begins = []
    for line in lines:
        match command := decode_command(line, borrowed):
            case Share(number, text):
                borrowed.keep(number, text)
            case Unshare(number):
                borrowed.drop(number)
            case _:
                begins.append(command)
    return begins


def test_what_sequences_share_is_sent_and_parsed_once():
    stem, end = shared_ids(list(range(3000))), shared_ids(list(range(200)))
    begins = [Begin(slot, 4, Ids(stem, [slot] * (slot % 2), end, end, [9]), PARAMS) for slot in range(50)]
    lender, borrowed = Lender(), Borrowed()
    lines = [encode(command) for begin in begins for command in lender.begin(begin, "one")]
    found = receive(lines, borrowed)
    assert found == [Begin(begin.slot, 4, list(begin.ids), PARAMS) for begin in begins]
    assert sum(map(len, lines)) < 1.2 * len(encode(begins[0]))
    assert len({id(begin.params.bias) for begin in found}) == 1
    receive(map(encode, lender.release("one")), borrowed)
    assert not borrowed


@pytest.mark.parametrize("length", [8000, 300_000])
def test_choices_share_the_int_objects_of_their_prompt(length):
    borrowed = Borrowed()
    borrowed.keep(1, ",".join(["1000"] * length))
    borrowed.keep(2, "2000")
    first, second = borrowed.ids("@1,5,@2"), borrowed.ids("@1,6,@2")
    assert (first[0] is second[0], first[-1] is second[-1]) == (True, True)
    borrowed.keep(1, "7")
    assert borrowed.ids("@1,@2") == [7, 2000]


def test_the_earlier_prompts_of_a_batch_stay_compact(monkeypatch):
    monkeypatch.setattr("logitline_protocol.borrowed._RECENT_IDS", 2000)
    borrowed, text = Borrowed(), ",".join(["1000"] * 500)
    tracemalloc.start()
    for number in range(100):
        borrowed.keep(number, text)
        borrowed.ids(f"@{number}")
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 100 * 500 * 10
    assert borrowed.ids("@0") == [1000] * 500


def test_one_holder_does_not_release_the_values_of_another():
    lender, borrowed, begin = Lender(), Borrowed(), Begin(0, 1, [5], PARAMS)
    commands = [*lender.begin(begin, "one"), *lender.begin(begin, "two"), *lender.release("one")]
    assert receive(map(encode, [*commands, *lender.begin(begin, "two")]), borrowed) == [begin] * 3


@pytest.mark.parametrize("rest", ["@2", "1,@2", "@1,,2", "1@1", "bias=@2 5", "bias=@1 5", "@1," * 40 + "1"])
def test_a_bad_reference_costs_only_its_slot(rest):
    borrowed = Borrowed()
    borrowed.keep(1, ",".join("7" * 10**6))
    with pytest.raises(BeginError):
        decode_command(f"BGEN 0 1 {rest}", borrowed)


def test_a_long_list_is_read_in_pieces_without_loss():
    begin = Begin(0, 1, list(range(200_000)), Params(bias=tuple((n, n / 4) for n in range(50_000))))
    assert decode_command(encode(begin)) == begin


def test_a_value_is_derived_once_for_each_argument():
    calls = []
    value = shared(tuple(range(200)))

    def compute(ids, argument):
        calls.append(argument)
        return len(ids) + argument

    assert [derived(value, compute, argument) for argument in (1, 2, 1)] == [201, 202, 201]
    assert calls == [1, 2]


def test_runs_of_ids_read_like_a_list():
    rng = random.Random(0)
    for _ in range(200):
        runs = [rng.choices(range(99), k=rng.randrange(5)) for _ in range(3)]
        ids, plain = Ids(array("i", runs[0]), runs[1]) + runs[2], sum(runs, start=[])  # noqa: RUF017
        start, stop = rng.randint(-14, 14), rng.randint(-14, 14)
        assert (ids, len(ids), ids[start:stop]) == (plain, len(plain), plain[start:stop])
        assert [ids[place] for place in range(-len(plain), len(plain))] == plain + plain
        assert ids != [*plain[:-1], 100]
