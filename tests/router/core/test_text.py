from hypothesis import given, settings
from hypothesis import strategies as st

from logitline.core.request import TextRules
from logitline.core.text import TextStream, spell
from logitline.core.vocabulary import Vocabulary
from tests.support.tokenizers import PIECES, ids_of, sentencepiece_tokenizer

VOCABULARY = Vocabulary(sentencepiece_tokenizer())
WHOLE = ids_of("a", "b", "▁", "▁ab", "é")
BYTES = ids_of("<0xC3>", "<0xA9>", "<0xF0>", "<0x9F>", "<0xA6>", "<0x8A>", "<0xED>")
seeded = settings(max_examples=400, derandomize=True, deadline=None, database=None)


def text_of(ids):
    return b"".join(map(VOCABULARY.piece, ids)).decode(errors="replace")


@seeded
@given(st.lists(st.sampled_from(WHOLE + BYTES)))
def test_text_and_offsets_match_decoding_all_at_once(ids):
    text, offsets = spell(VOCABULARY, ids)
    assert text == text_of(ids)
    assert offsets == sorted(offsets)
    for token, offset in zip(ids, offsets, strict=True):
        assert token in BYTES or text.startswith(text_of([token]), offset)


@seeded
@given(
    st.lists(st.sampled_from(WHOLE)),
    st.lists(st.text("ab é", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_a_stream_ends_at_the_first_token_that_completes_a_stop(ids, stops, keep):
    stream = TextStream(VOCABULARY, TextRules(tuple(stops), keep))
    sent = ""
    for count, token in enumerate(ids, 1):
        matched = stream.add(token)
        sent += stream.take()
        text = text_of(ids[:count])
        if found := sorted((text.index(stop), len(stop), stop) for stop in stops if stop in text):
            start, length, stop = found[0]
            assert (matched, sent) == (stop, text[: start + length * keep])
            return
        assert matched is None
        held = text.removeprefix(sent)
        assert not held or any(stop.startswith(held) for stop in stops)
    stream.end()
    assert sent + stream.take() == text_of(ids)


def test_a_stop_is_found_across_the_parts_of_a_character():
    stream = TextStream(VOCABULARY, TextRules(("é",)))
    assert [stream.add(token) for token in ids_of("a", "<0xC3>", "<0xA9>")] == [None, None, "é"]
    assert stream.take() == "a"


def test_every_id_has_a_label_of_its_own():
    labels = VOCABULARY.labels
    assert len({labels[token] for token in range(len(PIECES) + 5)}) == len(PIECES) + 5
    assert [labels[token] for token in ids_of("a", "<0x61>", "<0xF0>")] == ["a", r"bytes:\x61", r"bytes:\xf0"]
