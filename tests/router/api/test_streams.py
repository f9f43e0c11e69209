from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.api import CHAT, COMPLETIONS, HELLO, comparable, joined, running_api
from tests.support.server import fake_engines, wait_for

# "a", "b", " b", the end of sequence, another special token, and the parts of "🦊" and "é".
ALPHABET = [81, 82, 278, 2, 1, 10813, 116, 228, 139, 119]
LONG = {"prompt": [5] * 200, "max_tokens": 7000, "ignore_eos": True}

options = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 1000),
        "max_tokens": st.integers(0, 24),
        "allowed_token_ids": st.lists(st.sampled_from(ALPHABET), min_size=2, unique=True),
        "stop": st.lists(st.text("ab é\ufffd", min_size=1, max_size=3), max_size=2),
        "n": st.integers(1, 3),
        "prompt_logprobs": st.none() | st.integers(0, 2),
        "stream_options": st.just({"include_usage": True}),
    }
    | dict.fromkeys(
        ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "return_token_ids"), st.booleans()
    )
)
completions = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from(["é 🦊", ["a", "b c"], [81, 10813]]),
        "echo": st.booleans(),
        "logprobs": st.none() | st.integers(0, 2),
    }
)
chats = st.fixed_dictionaries({"messages": st.just(HELLO), "logprobs": st.booleans()})


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(options, completions | chats)
def test_a_joined_stream_equals_the_plain_reply(api, shared, own):
    path, body = CHAT if "messages" in own else COMPLETIONS, shared | own
    assert comparable(joined(api.stream(path, body))) == comparable(api.ok(path, body))


def test_a_stream_of_single_steps_equals_the_plain_reply(slow_api):
    body = {
        "prompt": "a",
        "seed": 2,
        "n": 2,
        "logprobs": 1,
        "allowed_token_ids": [81, 82, 139, 119],
        "stop": "aaa",
    }
    chunks = slow_api.stream(COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    assert len(chunks) > 3
    assert comparable(joined(chunks)) == comparable(slow_api.ok(COMPLETIONS, body))


def test_a_large_reply_equals_its_small_parts(api):
    body = {"seed": 1, "echo": True, "logprobs": 20, "max_tokens": 2, "prompt_logprobs": 1}
    prompts = [list(range(start, start + 200)) for start in (100, 200, 300)]
    parts = [api.choices(prompt=prompt, **body)[0] | {"index": index} for index, prompt in enumerate(prompts)]
    assert api.choices(prompt=prompts, **body) == parts


def test_a_workers_refusal_before_the_first_token_is_a_true_400(api):
    body = {"prompt": "a", "allowed_token_ids": [2], "min_tokens": 2, "stream": True}
    assert api.error(COMPLETIONS, body)["code"] == "numeric"


def test_a_failure_after_the_headers_is_an_error_frame():
    inexact = fake_engines("--features", "prompt", "--step-delay", 0.02, "--fault", "die", "--fault-after", 5)
    with running_api(inexact) as api:
        first, *_, last = api.stream(COMPLETIONS, {"prompt": "a", "ignore_eos": True})
    assert first["choices"][0]["text"]
    assert (last["error"]["code"], last["error"]["type"]) == ("replica_failure", "server_error")


def test_hanging_up_on_a_plain_request_frees_its_slots_queued_or_running(slow_api):
    with (
        slow_api.open_socket(COMPLETIONS, LONG | {"n": 4}),
        slow_api.open_socket(COMPLETIONS, LONG | {"n": 4}),
    ):
        slow_api.wait_for_requests(2)
        wait_for(lambda: slow_api.in_flight() >= 4)
    slow_api.wait_until_idle()


def test_hanging_up_in_the_middle_of_a_stream_frees_its_slots(slow_api):
    with slow_api.open_socket(COMPLETIONS, LONG | {"prompt": "a", "n": 4, "stream": True}) as connection:
        assert connection.recv(15) == b"HTTP/1.1 200 OK"
    slow_api.wait_until_idle()


def test_streams_abandoned_before_their_first_byte_leave_nothing(slow_api):
    connections = [slow_api.open_socket(COMPLETIONS, LONG | {"stream": True}) for _ in range(50)]
    slow_api.wait_for_requests(50)
    for connection in connections:
        connection.close()
    slow_api.wait_until_idle()


def test_a_client_that_stops_reading_is_cut_off(slow_api):
    # Each chunk of /generate repeats all before it, and so fills the buffers quickly.
    body = {"text": "a", "stream": True, "return_logprob": True, "top_logprobs_num": 1000}
    body["sampling_params"] = {"max_new_tokens": 8000, "ignore_eos": True}
    with slow_api.configured({"client_timeout": 0.2}), slow_api.open_socket("/generate", body):
        slow_api.wait_for_requests(1)
        slow_api.wait_until_idle()
