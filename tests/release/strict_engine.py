"""An engine on stdio that knows the released protocol and not a word more. It must never learn any.

    python strict_engine.py FOLDER

It shares no code with the project. A line that it cannot read goes to FOLDER/refused, and ends it. If
FOLDER/die exists, it removes that and dies after a reply's second token. Tokens are a hash of the ids and
of the keys that shape a sample, so a reply shows whether those arrived whole.
"""

import hashlib
import re
import sys
from pathlib import Path
from urllib.parse import unquote

VOCAB = 49152
READY = (
    f"READY 1 slots=8 ctx=8192 vocab={VOCAB} logprobs=all max_top=8 processors=mine"
    " features=exact,prompt,ids,beams,grammar,flush,load fingerprint=01d"
)

_COUNT = "[0-9]+"
_FLOAT = r"-?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?"
# The release escapes `@` and `,` in a text, so a bare one is syntax that it lacks.
_TEXT = "([A-Za-z0-9_.~/+-]|%[0-9A-Fa-f]{2})+"


def _list(item):
    return f"{item}(,{item})*"


def _ids(text):
    return [int(token) for token in text.split(",")]


def _bias(text):
    return sorted((int(token), float(value)) for token, value in re.findall("([^,]+):([^,]+)", text))


# Each key's syntax, its reader and its default.
KEYS = {
    "seed": (f"-?{_COUNT}", int, 0),
    **dict.fromkeys(("choice", "top_k", "min_tokens", "beams", "resume"), (_COUNT, int, 0)),
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "length_penalty"), (_FLOAT, float, 1.0)),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty"), (_FLOAT, float, 0.0)),
    "bias": (_list(f"{_COUNT}:{_FLOAT}"), _bias, []),
    **dict.fromkeys(("allowed", "stop_ids"), (_list(_COUNT), lambda text: sorted(_ids(text)), [])),
    "ids": (_list(_COUNT), _ids, []),
    **dict.fromkeys(("logprobs", "prompt_logprobs"), (_COUNT, int, None)),
    "mode": ("raw|scaled|processed", str, "raw"),
    "prompt_mode": ("raw|scaled", str, "raw"),
    "prompt_start": (_COUNT, int, 1),
    "grammar_kind": ("json_schema|regex|choice", str, ""),
    **dict.fromkeys(
        ("processor", "processor_params", "grammar", "salt", "fingerprint"), (_TEXT, unquote, "")
    ),
    "beam_stops": (_list(_TEXT), lambda text: sorted(map(unquote, text.split(","))), []),
    "beam_specials": ("skip|spell", str, "skip"),
}
_REPORTING = {"ids", "logprobs", "mode", "prompt_logprobs", "prompt_mode", "prompt_start"}
_SHAPING = sorted(KEYS.keys() - _REPORTING - {"resume", "salt", "fingerprint"})
_OTHER_LINES = f"HELLO 1|(STOP|PING|FLUSH) {_COUNT}|LOAD {_COUNT} model={_TEXT} weight_version={_TEXT}"


def _check(pattern, text):
    if not re.fullmatch(pattern, text):
        raise ValueError(f"cannot read {text[:80]!r}")
    return text


def _hash(*values):
    return int(hashlib.sha256(repr(values).encode()).hexdigest(), 16)


def _scores(context, token, top, named):
    best = _hash(context) % VOCAB

    def rank(each):
        return (each - best) % VOCAB + 1

    def logprob(each):
        return f"{-1 - rank(each) / 4096:.9g}"

    lists = {"top": [(best + place) % VOCAB for place in range(top)], "ids": named}
    pairs = {name: ",".join(f"{each}:{logprob(each)}" for each in ids) for name, ids in lists.items() if ids}
    return " ".join([logprob(token), str(rank(token)), *map("=".join, pairs.items())])


def _begin(slot, max_new, *fields):
    given = dict(field.split("=") for field in fields[:-1])
    if len(given) < len(fields) - 1 or given.keys() - KEYS.keys():
        raise ValueError(f"a repeated or unknown key among {list(given)}")
    keys = {
        key: read(_check(syntax, given[key])) if key in given else default
        for key, (syntax, read, default) in KEYS.items()
    }
    ids = _ids(_check(_list(_COUNT), fields[-1]))
    return _slot_lines(_check(_COUNT, slot), int(_check(_COUNT, max_new)), keys, ids)


def _slot_lines(slot, max_new, keys, ids):
    lines, shape = [], _hash([keys[key] for key in _SHAPING])
    if (top := keys["prompt_logprobs"]) is not None:
        for at in range(keys["prompt_start"], len(ids) - keys["resume"]):
            lines.append(f"PLP {slot} {at} {_scores(ids[:at], ids[at], top, keys['ids'])}")
    for beam in range(keys["beams"] or 1):
        context = list(ids)
        if keys["beams"]:
            lines.append(f"BEAM {slot} {beam} {-1 - beam} {(-1 - beam) * max_new} length")
        for index in range(keys["resume"], max_new):
            token = 1000 + _hash(shape, beam, context) % 1000  # never a stop id here
            lines.append(f"T {slot} {index} {token}")
            if keys["logprobs"] is not None:
                lines.append(f"LP {slot} {index} {_scores(context, token, keys['logprobs'], keys['ids'])}")
            context.append(token)
    generated = sum(line.startswith("T ") for line in lines)
    return [*lines, f"DONE {slot} length generated={generated}"]


def answer(line):
    """Raises ValueError for what the released protocol lacks."""
    match line.split():
        case []:
            return []
        case ["BGEN", *fields] if len(fields) >= 3:
            return _begin(*fields)
    verb, number, *fields = _check(_OTHER_LINES, " ".join(line.split())).split()
    return {
        "HELLO": [f"{READY} model=strict"],
        "STOP": [],  # every slot has ended before the next line is read
        "PING": [f"PONG {number} steps=0"],
        "FLUSH": [f"OK {number}"],
        "LOAD": [" ".join([READY, *fields]), f"OK {number}"],
    }[verb]


def main(folder):
    for line in sys.stdin:
        try:
            replies = answer(line)
        except ValueError as error:
            (folder / "refused").write_text(f"{error}, in {line[:200]}")
            return
        for reply in replies:
            if re.match("T [0-9]+ 2 ", reply) and (folder / "die").exists():
                (folder / "die").unlink()
                return
            print(reply, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
