"""Keeps users' text from becoming control tokens.

Before a template sees a user's string, a mark goes after each character that could open a control token.
Whatever the template then joins, cuts or replaces, the control tokens that it leaves whole are its own.
"""

import re
import secrets
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from logitline.core.windows import Windows

MARK = "\ud800"  # half a surrogate pair, which no decoded request holds
_ROLES = ("system", "developer", "user", "assistant")
_REASONING = ("<think>", "</think>")


class ControlTokens:
    """The special tokens, and the added ones that a template frames turns with, such as <tool_call>."""

    def __init__(self, backend: Tokenizer, template: str) -> None:
        self.backend = backend
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self.ids = {
            added.content: token
            for token, added in self._added.items()
            if added.special or _frames_turns(added.content, template)
        }
        self.names = {token: text for text, token in self.ids.items()}
        self.id_set = frozenset(self.names)
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._marks = {ord(text[0]): text[0] + MARK for text in self.ids}
        # What is left of a token after a part that the template writes by itself, as in '<|' + name + '|>'.
        self._endings = {
            text[length:]
            for text in self.ids
            for length in range(1, len(text))
            if any(text[:length] + after in template for after in ("'", '"', "{{"))
        }
        self.special = frozenset(added.content for added in self._added.values() if added.special)
        self._reasoning = [text for text in _REASONING if text not in self.special]

    def unfinished(self, text: str) -> int:
        """Where the end of a text could be the start of a control token's name; else its length."""
        return next((at for at in range(len(text)) if text[at:] in self._starts), len(text))

    @cached_property
    def _starts(self) -> frozenset[str]:
        return frozenset(text[:length] for text in self.ids for length in range(1, len(text)))

    def marked(self, value: Any) -> Any:
        """A JSON value, with marks in all its strings."""
        if isinstance(value, dict):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.marked(item) for item in value]
        if not isinstance(value, str):
            return value
        core, text = value.strip(), value.translate(self._marks)
        if (
            core
            and self._endings
            and any(core.startswith(ending) or ending.startswith(core) for ending in self._endings)
        ):
            return text.replace(core[0], MARK + core[0], 1)
        return text

    def marked_message(self, message: dict[str, Any]) -> dict[str, Any]:
        marked = {key: text if key == "role" else self.marked(text) for key, text in message.items()}
        if message["role"] == "assistant":
            # Replies show these, and templates look for them in the replies that come back.
            for text in self._reasoning:
                marked["content"] = marked["content"].replace(text.translate(self._marks), text)
        return marked

    @cached_property
    def aliased(self) -> "Aliased":
        return Aliased(self.backend, self._added, self.id_set)


class Aliased:
    """The same tokenizer, sharing its model, in which control tokens have names that nobody can guess."""

    def __init__(self, original: Tokenizer, added: dict[int, AddedToken], control: frozenset[int]) -> None:
        self.backend = Tokenizer(original.model)
        self.backend.normalizer, self.backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        secret = secrets.token_hex(8)
        self.names = {old.content: f"<{secret}{token}>" for token, old in added.items() if token in control}
        renamed = {
            token: AddedToken(self.names[old.content], lstrip=old.lstrip, rstrip=old.rstrip, normalized=False)
            if token in control
            else old
            for token, old in added.items()
        }
        self.backend.add_tokens(list(renamed.values()))
        # A model may have a control token among its own pieces, and reach it from plain text.
        unknown = getattr(original.model, "unk_token", None) or "<unk>"
        self._originals = {
            token: [
                part.id for character in added[token].content for part in original.model.tokenize(character)
            ]
            for token in control
            if original.model.id_to_token(token) == added[token].content != unknown
        }
        new_ids = {new.content: token for token, new in self.backend.get_added_tokens_decoder().items()}
        self._originals |= {new_ids[new.content]: [token] for token, new in renamed.items()}

    def original_ids(self, ids: list[int]) -> list[int]:
        return [original for token in ids for original in self._originals.get(token, (token,))]


class MarkedEncoder:
    """Gives the ids of marked texts. For one thread."""

    def __init__(self, control: ControlTokens, *, remember: bool = False) -> None:
        self._control, self._remember = control, remember
        self._ordinary = Windows(control.backend, remember=remember)

    def encode(self, marked: str, most: int | None = None) -> list[int]:
        control = self._control
        own = [control.ids[text] for text in control.pattern.findall(marked)]
        ids = self._ordinary.encode(marked.replace(MARK, ""), most)
        # The ids decide, since a normalizer can make a control token of other characters, or unmake one.
        found = list(filter(control.id_set.__contains__, ids))
        if found == own or (len(found) < len(own) and MARK not in marked):
            return ids
        del ids, found
        if not self._remember:
            self._ordinary = Windows(control.backend)
        aliased = control.aliased
        text = control.pattern.sub(lambda match: aliased.names[match[0]], marked).replace(MARK, "")
        return aliased.original_ids(self._aliased.encode(text, most))

    @cached_property
    def _aliased(self) -> Windows:
        return Windows(self._control.aliased.backend, remember=self._remember)


def _frames_turns(text: str, template: str) -> bool:
    """A template may put a role's token together from the role, so that its source does not show it."""
    if not template or not text.startswith(("<", "[")):
        return False
    return text in template or any(role in text.lower() for role in _ROLES)
