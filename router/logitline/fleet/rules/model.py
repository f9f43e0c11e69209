"""Whether a replica serves the model that the router has read."""

from typing import NamedTuple

from logitline_protocol.lines import Ready


class RouterModel(NamedTuple):
    """The model whose tokenizer the router has, as far as it is known."""

    vocab: int | None = None
    tokenizer: str = ""
    end_ids: tuple[int, ...] = ()

    def conflict(self, ready: Ready) -> str | None:
        """Why the router would give this replica's ids the wrong text, as far as READY can tell."""
        # A path may differ from machine to machine, and an engine that names no model may have none.
        if ready.model and self.vocab is not None and ready.vocab != self.vocab:
            sizes = f"with {ready.vocab} token ids, and the router's model has {self.vocab}"
            return f"it serves {ready.model}, {sizes}"
        if ready.tokenizer and self.tokenizer and ready.tokenizer != self.tokenizer:
            return (
                f"it serves {ready.model or 'a model'}, whose tokenizer has another vocabulary "
                f"({ready.tokenizer}) than the router's ({self.tokenizer})"
            )
        return None

    def other_ends(self, ready: Ready) -> str | None:
        if not (ready.end_ids and (self.end_ids or self.tokenizer)):
            return None
        # A config may keep a default id that its own vocabulary does not reach.
        theirs, ours = (
            sorted({token for token in ids if 0 <= token < ready.vocab})
            for ids in (ready.end_ids, self.end_ids)
        )
        if theirs == ours:
            return None
        return f"its checkpoint has the end ids {theirs}, but the router's {ours} stay in force"
