import queue
import threading

from logitline.core import cancellation
from logitline.dialects.openai.completions import CompletionCall
from tests.support.api import COMPLETIONS


def test_hanging_up_ends_the_tokenizing_of_a_batch(api, monkeypatch):
    started, ended, texts = threading.Event(), queue.Queue(), []
    encode, read = api.service.tokenizer.encode, CompletionCall.read

    def held_encode(text, *arguments):
        texts.append(text)
        started.set()
        assert cancellation._abandoned.get().wait(60)
        return encode(text, *arguments)

    def watched_read(service, body):
        try:
            return read(service, body)
        finally:
            ended.put(len(texts))

    monkeypatch.setattr(api.service.tokenizer, "encode", held_encode)
    monkeypatch.setattr(CompletionCall, "read", watched_read)
    with api.open_socket(COMPLETIONS, {"prompt": ["one of many"] * 2000}):
        assert started.wait(60)
    assert ended.get(timeout=60) == 1
