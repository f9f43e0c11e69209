"""vLLM's `bad_words`, as the sequences of ids that a reply may not hold."""

from logitline.core import Service
from logitline.core.validate import check_ids, check_limit
from logitline.errors import RequestError
from logitline_protocol.shared import shared


def banned_ids(service: Service, words: list[str]) -> tuple[tuple[int, ...], ...]:
    limits = service.config.limits
    check_limit(len(words), limits, "max_bad_words", "bad_words")
    check_limit(sum(map(len, words)), limits, "max_bad_words_length", "bad_words")
    banned = []
    for word in words:
        bare, spaced = (service.encode(space + word.lstrip(), False) for space in ("", " "))
        if not bare:
            raise RequestError("A word needs at least one token beside leading spaces.", param="bad_words")
        banned.append(tuple(bare))
        # vLLM's rule for whether the space gives the same word as it is written within a sentence.
        if len(spaced) == len(bare) and spaced[0] != bare[0]:
            banned.append(tuple(spaced))
    for ids in banned:
        check_ids(ids, service.declared.vocab, "bad_words")
    return shared(tuple(dict.fromkeys(banned)))
