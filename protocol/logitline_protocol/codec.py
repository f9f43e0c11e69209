"""Lines to text and back. This checks their form; slot.py and validation.py check their meaning."""

from typing import cast, get_args

from logitline_protocol.borrowed import Borrowed
from logitline_protocol.keys import Keys, word_reader
from logitline_protocol.lines import (
    Attach,
    Beam,
    Begin,
    Bye,
    Command,
    Detach,
    Done,
    Error,
    ErrorCode,
    Experts,
    Fail,
    Flush,
    Hello,
    Live,
    Load,
    Logprob,
    Ok,
    Params,
    Ping,
    Pong,
    PromptLogprob,
    Ready,
    Reason,
    Reply,
    Scores,
    Share,
    Stage,
    Status,
    Stop,
    Token,
    Unshare,
)
from logitline_protocol.values import (
    read_float32,
    read_ids,
    read_logprobs,
    read_natural,
    read_text,
    write_ids,
    write_logprobs,
    write_message,
    write_text,
)

_PARAMS = Keys(Params)
_LOAD = Keys(Load, positional=["number"])
_STAGE = Keys(Stage, positional=["number"])
_ATTACH = Keys(Attach, positional=["number"])
_OK = Keys(Ok, positional=["number"])
_READY = Keys(Ready, positional=["version"])
_STATUS = Keys(Status, always=["steps"])
_DONE = Keys(Done, positional=["slot", "reason"], always=["generated", "cached"])
_read_reason = word_reader(Reason)


class ProtocolError(Exception):
    """The other side broke the protocol. The message quotes no prompt, so it can be logged."""


class BeginError(ProtocolError):
    """A BGEN that names its slot but cannot be read. It costs that slot, not the connection."""

    def __init__(self, slot: int, text: str) -> None:
        super().__init__(text)
        self.slot = slot


def encode(message: Command | Reply) -> str:
    """One line of ASCII, without its newline."""
    match message:
        case Begin():
            keys = _PARAMS.write(message.params)
            return f"BGEN {message.slot} {message.max_new}{keys} {write_ids(message.ids)}"
        case Token():
            return f"T {message.slot} {message.index} {message.id}"
        case Logprob():
            return f"LP {message.slot} {message.index} {_write_scores(message.scores)}"
        case PromptLogprob():
            return f"PLP {message.slot} {message.position} {_write_scores(message.scores)}"
        case Done():
            return f"DONE {message.slot} {message.reason}{_DONE.write(message)}"
        case Share(number, text):
            return f"SHARE {number} {text}"
        case Unshare(number):
            return f"UNSHARE {number}"
        case Stop(slot):
            return f"STOP {slot}"
        case Ping(number):
            return f"PING {number}"
        case Pong(number, status):
            return f"PONG {number}{_STATUS.write(status)}"
        case Experts(slot, position, ids):
            return f"EXP {slot} {position} {write_ids(ids)}"
        case Live(slot, index, parents, ids, sums):
            return f"LIVE {slot} {index} {write_ids(parents)} {write_logprobs(ids, sums)}"
        case Beam(slot, index, score, cumulative, reason):
            return f"BEAM {slot} {index} {score:.9g} {cumulative:.9g} {reason}"
        case Error(slot, code, text):
            return f"ERR {slot} {code} {write_message(text)}"
        case Hello(version):
            return f"HELLO {version}"
        case Ready():
            return f"READY {message.version}{_READY.write(message)}"
        case Flush(number):
            return f"FLUSH {number}"
        case Load():
            return f"LOAD {message.number}{_LOAD.write(message)}"
        case Stage():
            return f"STAGE {message.number}{_STAGE.write(message)}"
        case Attach():
            return f"ATTACH {message.number}{_ATTACH.write(message)}"
        case Detach(adapter):
            return f"DETACH {write_text(adapter)}"
        case Ok():
            return f"OK {message.number}{_OK.write(message)}"
        case Fail(number, text):
            return f"FAIL {number} {write_message(text)}"
        case Bye(text):
            return f"BYE {write_message(text)}" if text else "BYE"


def write_key(name: str, value: object) -> str:
    """The text of one key's value in BGEN."""
    return _PARAMS.write_value(name, value)


def decode_command(line: str, borrowed: Borrowed | None = None) -> Command:
    fields = line.split()
    try:
        match fields:
            case ["BGEN", slot, *rest]:
                return _read_begin(read_natural(slot), rest, borrowed)
            case ["SHARE", number, text]:
                return Share(read_natural(number), text)
            case ["UNSHARE", number]:
                return Unshare(read_natural(number))
            case ["STOP", slot]:
                return Stop(read_natural(slot))
            case ["PING", number]:
                return Ping(read_natural(number))
            case ["HELLO", version]:
                return Hello(read_natural(version))
            case ["FLUSH", number]:
                return Flush(read_natural(number))
            case ["LOAD", number, *keys]:
                return Load(read_natural(number), **_LOAD.read(keys, skip_unknown=False))
            case ["STAGE", number, *keys]:
                return Stage(read_natural(number), **_STAGE.read(keys, skip_unknown=False))
            case ["ATTACH", number, *keys]:
                return Attach(read_natural(number), **_ATTACH.read(keys, skip_unknown=False))
            case ["DETACH", adapter]:
                return Detach(read_text(adapter))
        raise ValueError("unknown command, or wrong number of fields")
    except ValueError as error:
        raise _unreadable(fields, error) from None


def decode_reply(line: str) -> Reply:
    fields = line.split()
    try:
        match fields:
            case ["T", slot, index, token, *keys]:
                _skip(keys)
                return Token(read_natural(slot), read_natural(index), read_natural(token))
            case ["LP", slot, index, logprob, rank, *keys]:
                return Logprob(read_natural(slot), read_natural(index), _read_scores(logprob, rank, keys))
            case ["PLP", slot, position, logprob, rank, *keys]:
                scores = _read_scores(logprob, rank, keys)
                return PromptLogprob(read_natural(slot), read_natural(position), scores)
            case ["DONE", slot, reason, *keys]:
                return Done(read_natural(slot), _read_reason(reason), **_DONE.read(keys, skip_unknown=True))
            case ["PONG", number, *keys]:
                return Pong(read_natural(number), Status(**_STATUS.read(keys, skip_unknown=True)))
            case ["EXP", slot, position, ids, *keys]:
                _skip(keys)
                return Experts(read_natural(slot), read_natural(position), read_ids(ids))
            case ["LIVE", slot, index, parents, beams, *keys]:
                _skip(keys)
                return Live(read_natural(slot), read_natural(index), read_ids(parents), *read_logprobs(beams))
            case ["BEAM", slot, index, score, cumulative, reason, *keys]:
                _skip(keys)
                sums = read_float32(score), read_float32(cumulative)
                return Beam(read_natural(slot), read_natural(index), *sums, _read_reason(reason))
            case ["ERR", slot, code, *words]:
                known = cast(ErrorCode, code) if code in get_args(ErrorCode) else "internal"
                return Error(read_natural(slot), known, read_text(" ".join(words)))
            case ["READY", version, *keys]:
                return Ready(version=read_natural(version), **_READY.read(keys, skip_unknown=True))
            case ["OK", number, *keys]:
                return Ok(read_natural(number), **_OK.read(keys, skip_unknown=True))
            case ["FAIL", number, *words]:
                return Fail(read_natural(number), read_text(" ".join(words)))
            case ["BYE", *words]:
                return Bye(read_text(" ".join(words)))
        raise ValueError("unknown reply, or too few fields")
    except ValueError as error:
        raise _unreadable(fields, error) from None


def _unreadable(fields: list[str], error: ValueError) -> ProtocolError:
    return ProtocolError(f"cannot read a line that starts {fields[0][:16] if fields else ''!r}: {error}")


def _skip(keys: list[str]) -> None:
    for key in keys:
        if "=" not in key:
            raise ValueError("too many fields")


def _read_begin(slot: int, fields: list[str], borrowed: Borrowed | None) -> Begin:
    try:
        if len(fields) < 2 or "=" in fields[-1]:
            raise ValueError("BGEN needs max_new and, at its end, the prompt's ids")
        params = Params(**_PARAMS.read(fields[1:-1], skip_unknown=False, borrowed=borrowed))
        ids = borrowed.ids(fields[-1]) if borrowed else read_ids(fields[-1])
        return Begin(slot, read_natural(fields[0]), ids, params)
    except ValueError as error:
        raise BeginError(slot, str(error)) from None


def _write_scores(scores: Scores) -> str:
    text = f"{scores.logprob:.9g} {scores.rank}"
    if scores.top_ids:
        text += " top=" + write_logprobs(scores.top_ids, scores.top_logprobs)
    if scores.named_ids:
        text += " ids=" + write_logprobs(scores.named_ids, scores.named_logprobs)
    return text


def _read_scores(logprob: str, rank: str, keys: list[str]) -> Scores:
    _skip(keys)
    scores = Scores(read_float32(logprob), read_natural(rank))
    for key in keys:
        if key.startswith("top="):
            scores.top_ids, scores.top_logprobs = read_logprobs(key[4:])
        elif key.startswith("ids="):
            scores.named_ids, scores.named_logprobs = read_logprobs(key[4:])
    return scores
