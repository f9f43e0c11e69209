"""An engine as the released docs/protocol.md says to write one in Python. It must stay as it is."""

from logitline_protocol.engine import Engine, LoadError
from logitline_protocol.host import serve
from logitline_protocol.lines import Done, Ready, Status, Token
from logitline_protocol.options import open_listener


class Repeater(Engine):
    ready = Ready(slots=2, ctx=64, vocab=301, logprobs="none", features=frozenset({"flush", "load"}))

    def __init__(self):
        self._lines = []

    @property
    def busy(self):
        return bool(self._lines)

    def begin(self, request):
        token = (request.ids[-1] + request.params.seed + len(request.params.bias)) % 301
        self._lines += [Token(request.slot, index, token) for index in range(request.max_new)]
        self._lines.append(Done(request.slot, "length", request.max_new))

    def stop(self, slot):
        pass

    def step(self):
        lines, self._lines = self._lines, []
        return lines

    def status(self):
        return Status(steps=0)

    def flush(self):
        pass

    def load(self, model, weight_version):
        raise LoadError("it has no weights")


if __name__ == "__main__":
    serve(Repeater(), open_listener("stdio"))
