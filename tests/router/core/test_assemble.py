from logitline.core.assemble import Assembler
from logitline.core.request import Finish, Item, TextRules, Usage
from logitline.core.validate import make_request
from logitline.core.vocabulary import Vocabulary
from logitline.limits import Limits
from logitline_protocol.lines import Beam, Done, Logprob, Params, Ready, Scores, Token
from tests.support.tokenizers import ids_of, sentencepiece_tokenizer

A, B = ids_of("a", "b")
MODEL = Ready(slots=1, ctx=64, vocab=300, logprobs="all")


def assembler(n=1, **params):
    item = Item([A, A, A], 8, Params(logprobs=0, **params), n, TextRules(("b",)), "name")
    return Assembler(make_request([item], {}, Limits(), MODEL), Vocabulary(sentencepiece_tokenizer()))


def tokens(*ids):
    pairs = ((Token(0, index, token), Logprob(0, index, Scores(-1.0, 1))) for index, token in enumerate(ids))
    return [line for pair in pairs for line in pair]


def test_lines_after_a_stop_string_are_dropped_but_its_done_is_counted():
    choices = assembler()
    assert choices.feed(tokens(A, B, A)) == [0]
    choices.feed([Done(0, "cancel", 3, cached=2, compiled=1)])
    [delta] = choices.take()
    assert (delta.text, delta.ids, len(delta.scores)) == ("a", [A, B], 2)
    assert delta.finish == Finish("stop", "b", cached=2, compiled=1)
    assert choices.usage() == Usage(prompt=3, completion=2, cached=2)


def test_an_abort_that_meets_the_end_is_not_reported_as_complete():
    choices = assembler()
    choices.feed(tokens(A))
    assert (choices.abort("other"), choices.abort("name")) == ([], [0])
    choices.feed([Done(0, "length", 8)])
    assert choices.take()[0].finish.reason == "abort"


def test_each_beam_is_trimmed_by_itself_and_never_stops_the_search():
    choices = assembler(n=3, beams=3)
    lines = [Beam(0, 0, -1.0, -2.0, "stop"), *tokens(A, B), Beam(0, 1, -1.5, -3.0, "length"), *tokens(A, A)]
    assert choices.feed([*lines, Done(0, "stop", 4)]) == []
    assert [(delta.choice, delta.text, delta.finish) for delta in choices.take()] == [
        (0, "a", Finish("stop", "b", beam_score=-1.0, cumulative_logprob=-2.0)),
        (1, "aa", Finish("length", beam_score=-1.5, cumulative_logprob=-3.0)),
    ]
