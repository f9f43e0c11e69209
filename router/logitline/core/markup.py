"""Spell a reply's control tokens for a parser, which must not take their names in ordinary text for them."""

from collections import deque

from logitline.core.control import MARK, ControlTokens


class Markup:
    """Takes a reply's tokens and its text, which may lag behind them and leave special tokens out."""

    def __init__(self, control: ControlTokens, skip_special: bool) -> None:
        self._control = control
        self._hidden = control.special if skip_special else frozenset()
        self._due: deque[tuple[int, str]] = deque()  # where in the text a control token stands, and its name
        self._text = ""
        self._passed = 0  # characters before _text

    def note(self, token: int, offset: int) -> None:
        if name := self._control.names.get(token):
            self._due.append((offset, name))

    def spell(self, text: str, last: bool = False) -> str:
        self._text += text
        spelled = ""
        while self._due:
            offset, name = self._due[0]
            before, width = offset - self._passed, 0 if name in self._hidden else len(name)
            if before + width > len(self._text):
                break
            spelled += self._take(before) + name
            self._take(width)
            self._due.popleft()
        return spelled + self._take(len(self._text) if last else self._control.unfinished(self._text))

    def shown(self, spelled: str) -> str:
        """What a parser left of that as text, as the reply would have had it."""
        pattern = self._control.pattern
        return pattern.sub(lambda name: "" if name[0] in self._hidden else name[0], spelled).replace(MARK, "")

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        self._passed += length
        return self._control.pattern.sub(lambda name: name[0][0] + MARK + name[0][1:], taken)
