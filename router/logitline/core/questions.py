"""The ids of prompts that begin alike, and of the labels that follow each."""

from logitline.core.labels import Label
from logitline.core.service import Service

_TAIL = 32  # characters of a prompt, which decide how the text after it is tokenized


class QuestionEncoder:
    """For one request. With `marked`, prompts are marked texts, and labels stay text too."""

    def __init__(self, service: Service, *, marked: bool) -> None:
        self._service, self._marked = service, marked
        self._control = service.tokenizer.control
        self._prompts = service.tokenizer.encoder(marked=marked, remember=True)
        self._short = service.tokenizer.encoder(marked=marked)
        self._known: dict[str, list[int]] = {}

    def prompt(self, text: str) -> list[int]:
        service, tokenizer = self._service, self._service.tokenizer
        ids = service.encode_with(self._prompts, text)
        if not tokenizer.has_chat_template:
            ids = tokenizer.with_special_tokens(ids)
        service.check_tokens(service.prompt_ids(ids))
        return ids

    def labels(self, prompt: str, texts: list[str]) -> list[Label]:
        start = max(len(prompt) - _TAIL, 0)
        # Half of a control token would be plain text.
        nearby = self._control.pattern.finditer(
            prompt, max(start - self._service.tokenizer.vocabulary.longest, 0)
        )
        start = min([start, *(match.start() for match in nearby if match.end() > start)])
        labels = [self._after(prompt[start:], text) for text in texts]
        for label in labels:
            self._service.check_tokens(label)
        return labels

    def _after(self, tail: str, text: str) -> Label:
        if self._marked:
            text = self._control.marked(text)
        # A label may merge with the prompt's last token, which is fixed. After a line break it then
        # at least gets no space in front, as it would by itself from SentencePiece.
        for before in tail, "\n":
            head, ids = self._ids(before), self._ids(before + text)
            if ids[: len(head)] == head and len(ids) > len(head):
                return tuple(ids[len(head) :])
        return tuple(self._ids(text))

    def _ids(self, text: str) -> list[int]:
        if len(self._known) > 4096:
            self._known.clear()
        if text not in self._known:
            self._known[text] = self._short.encode(text).copy()
        return self._known[text]
