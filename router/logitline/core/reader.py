"""Read a reply into text, reasoning and tool calls, token by token: no chunking can change them."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Any

from logitline.core.control import MARK, ControlTokens
from logitline.core.markup import Markup
from logitline.core.regions import UNCLAIMED, Regions
from logitline.core.reply_parts import Part, Reasoning, Text, ToolCall

_SEAM = "\udbff"  # after a prefill, whose end would otherwise be held as the start of a marker, and repeated


class Reading:
    """What the readers of one prompt's choices share. Without `tools`, a call is text."""

    def __init__(
        self,
        regions: Regions,
        control: ControlTokens,
        prompt: Sequence[int],
        written: str,
        tools: Sequence[dict[str, Any]],
    ) -> None:
        self.regions, self.control, self.tools = regions, control, regions.format.parser_tools(tools)
        self.written = written + _SEAM if written.strip() else written
        self._prompt = hashlib.sha256(array("i", prompt)).hexdigest() if tools else ""

    def call_id(self, *call: object) -> str:
        """Not of the seed, which is drawn anew for a greedy request that is sent again."""
        return self.regions.format.call_id(hashlib.sha256(ascii((self._prompt, call)).encode()).hexdigest())


class Reader:
    """Whitespace beside markup is dropped. Everything else is in some part."""

    def __init__(self, reading: Reading, choice: int, skip_special: bool) -> None:
        self._reading, self._choice = reading, choice
        self._format = reading.regions.format
        self._markup = Markup(reading.control, skip_special)
        self._finder = reading.regions.finder(reading.written, bool(reading.tools))
        self._parts: list[Part] = []
        self._said: set[type[Text | Reasoning]] = set()
        self._space = self._unclaimed = ""
        self._tokens = self._settled = self.calls = self.reasoning_tokens = 0
        events = self._finder.initial_events
        self._reasoning = bool(events) and self._is_reasoning(events[-1]) and "value" not in events[-1]
        self._after_markup = self._reasoning

    def note(self, token: int, offset: int) -> None:
        """Before `add`, for a token that goes into the text, at this offset."""
        self._markup.note(token, offset)

    def add(self, text: str) -> None:
        """For each token, with the text that it released."""
        self._tokens += 1
        events = self._finder.feed(self._markup.spell(text))
        # The parser may hold an opener back until it has seen the next token.
        if self._reasoning or any(map(self._is_reasoning, events)):
            self.reasoning_tokens += self._tokens - self._settled
        if self._reasoning or events:
            self._settled = self._tokens
        self._follow(events)

    def end(self, text: str, by_itself: bool) -> None:
        """Only a reply that ended by itself can have a whole call that lacks its closing marker."""
        self._follow(self._finder.feed(self._markup.spell(text, last=True)))
        self._follow(self._finder.finalize()[1], cut_off=not by_itself)
        if self._space and not self._after_markup:
            self._emit(Text, self._space)
        if self._unclaimed.strip() and not (self.calls or Text in self._said):
            self._say(Text, self._unclaimed)

    def take(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts

    def _is_reasoning(self, event: dict[str, Any]) -> bool:
        return bool(event["field"] == self._format.reasoning_field)

    def _follow(self, events: list[dict[str, Any]], cut_off: bool = False) -> None:
        for event in events:
            if event["field"] == self._format.calls_field:
                if "value" in event:
                    self._call([piece.replace(_SEAM, "") for piece in event["value"]], cut_off)
            elif "text" in event:
                text = self._markup.shown(event["text"]).replace(_SEAM, "")
                if event["field"] == UNCLAIMED:
                    self._unclaimed += text
                else:
                    self._say(Reasoning if self._is_reasoning(event) else Text, text)
            elif self._is_reasoning(event):
                self._reasoning = event["type"] == "region_open"
                self._space, self._after_markup = "", True
                if not self._reasoning and Reasoning in self._said:
                    self._emit(Reasoning, "")  # the closing marker's tokens are the reasoning's

    def _call(self, pieces: list[str], cut_off: bool) -> None:
        reading = self._reading
        calls = [] if cut_off and not pieces[-1] else reading.regions.calls(pieces, reading.tools)
        if not calls:
            self._say(Text, "".join(pieces).replace(MARK, ""))
            return
        self._space, self._after_markup = "", True
        for name, arguments in calls:
            call_id = reading.call_id(self._choice, self.calls, name, arguments)
            self._parts.append(ToolCall(self._tokens, self.calls, call_id, name, arguments))
            self.calls += 1

    def _say(self, kind: type[Text | Reasoning], text: str) -> None:
        # Where a call interrupts the text, this space is all that keeps the two halves apart.
        if self._after_markup and kind not in self._said:
            text = text.lstrip()
        if words := text.rstrip():
            self._emit(kind, self._space + words)
            self._said.add(kind)
            self._space, self._after_markup = "", False
        self._space += text[len(words) :]

    def _emit(self, kind: type[Text | Reasoning], text: str) -> None:
        last = self._parts[-1] if self._parts else None
        if isinstance(last, kind):
            last.end, last.text = self._tokens, last.text + text
        else:
            self._parts.append(kind(self._tokens, text))
