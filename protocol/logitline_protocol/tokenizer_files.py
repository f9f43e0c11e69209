"""A checkpoint's tokenizer and end ids, as the router and every worker read them.

The usual tokenizer.json is handled as JSON. Building it, or importing transformers, would cost
each worker time and memory that only grammars need.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw, Struct, structs

from logitline_protocol.engine import LoadError
from logitline_protocol.files import CONFIG, Files, converted, one_line
from logitline_protocol.gguf.header import Header

_WHOLE, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_OLDER_FORMATS = ("vocab.json", "tokenizer.model", "tiktoken.model", "tekken.json")
_OTHER_PARTS = ("merges.txt", "special_tokens_map.json", "added_tokens.json")
_CLASS_OF_FAMILY = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_SIZE_OF_FAMILY = {"gemma3": 262208}  # whose published configs leave it to transformers' default
# In the order in which transformers gives them ids, if they are new.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class Unconvertible(LoadError):
    """The tokenizer may be sound: it needs a library that is not installed, or is of an unknown kind."""


@dataclass(frozen=True)
class SavedTokenizer:
    json: bytes  # for tokenizers.Tokenizer, with the added tokens of all files
    digest: str  # of what each of the model's ids spells
    named: dict[str, str]  # such as eos_token
    eos_id: int | None
    settings: dict[str, Any]  # tokenizer_config.json


class _Added(Struct):
    content: str
    id: int = 0
    special: bool = False
    normalized: bool | None = None
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Whole(Struct):
    model: _Model
    added_tokens: list[_Added] = []


class _Settings(Struct):
    added_tokens_decoder: dict[str, _Added] | None = None


class _Ids(Struct):
    eos_token_id: int | list[int] | None = None
    vocab_size: int | None = None
    text_config: "_Ids | None" = None  # of a multimodal model


class _Template(Struct):
    chat_template: str | None = None


def vocabulary_size(config: dict[str, Any]) -> int | None:
    """The number of the model's ids, which may be more or fewer than its tokenizer's tokens."""
    ids = converted(config, _Ids, CONFIG)
    return (ids.text_config or ids).vocab_size or _SIZE_OF_FAMILY.get(str(config.get("model_type")))


def end_ids(model: Files, config: dict[str, Any], tokenizer: SavedTokenizer | None) -> tuple[int, ...]:
    """A config may keep a default end id that its own vocabulary does not reach, which is left out."""
    own = converted(config, _Ids, CONFIG)
    sources = (model.json("generation_config.json", _Ids), own, own.text_config)
    declared = [*(source.eos_token_id for source in sources if source), tokenizer and tokenizer.eos_id]
    ids = [token for entry in declared for token in (entry if isinstance(entry, list) else [entry])]
    size = vocabulary_size(config) or 2**31
    return tuple(dict.fromkeys(token for token in ids if isinstance(token, int) and 0 <= token < size))


def tokenizer_files(model: Files, tokenizer: str | None) -> Files:
    """Where the tokenizer is, given the `tokenizer` option."""
    return model if tokenizer in (None, model.name) else Files(str(tokenizer))


def read_tokenizer(files: Files, config: dict[str, Any]) -> SavedTokenizer | None:
    """`config` is the model's. Raises LoadError."""
    path = files.find(_WHOLE)
    embedded = _from_gguf(files.gguf) if files.gguf else None
    if not (embedded or path or any(map(files.find, _OLDER_FORMATS))):
        return None
    settings = files.json(_SETTINGS, dict[str, Any]) or {}
    # A multimodal model may keep its template with its processor.
    if not settings.get("chat_template") and (processor := files.json("chat_template.json", _Template)):
        settings["chat_template"] = processor.chat_template
    try:
        if embedded:
            text = embedded
        elif path is None or settings.get("fix_mistral_regex"):
            text, implied = _from_transformers(files, settings, config)
            settings = implied | {key: value for key, value in settings.items() if value is not None}
        else:
            text = path.read_bytes()
        return _completed(text, files, settings, vocabulary_size(config))
    except (msgspec.MsgspecError, ValueError, OSError, RecursionError) as error:
        raise LoadError(f"the tokenizer in {files.name} cannot be read: {one_line(error)}") from None


def _completed(text: bytes, files: Files, settings: dict[str, Any], size: int | None) -> SavedTokenizer:
    whole = msgspec.json.decode(text, type=_Whole)
    vocab = whole.model.vocab
    ids = vocab if isinstance(vocab, dict) else {piece: token for token, (piece, _) in enumerate(vocab)}
    listed, named, unnamed = _declared_tokens(files, settings, whole.added_tokens)
    roles = {token.content for token in named.values()}
    added = {token.content: token for token in whole.added_tokens}
    for token in listed:
        if added.get(token.content) is None or not _same(token, added[token.content]):
            added[token.content] = structs.replace(token, special=token.special or token.content in roles)
    for token in (*named.values(), *unnamed):
        added.setdefault(token.content, token)
    added.pop("", None)
    # As in tokenizers, a new token takes the next id, whichever one a file states.
    first_new = next_id = len(vocab)
    for token in added.values():
        token.id = ids.setdefault(token.content, next_id)
        token.normalized = not token.special if token.normalized is None else token.normalized
        next_id = max(next_id, token.id + 1)
    parts = msgspec.json.decode(text, type=dict[str, Raw])
    return SavedTokenizer(
        msgspec.json.encode(parts | {"added_tokens": [*added.values()], "truncation": None, "padding": None}),
        _digest(ids, first_new, size),
        {role: token.content for role, token in named.items()},
        ids.get(named["eos_token"].content) if "eos_token" in named else None,
        settings,
    )


def _same(one: _Added, other: _Added) -> bool:
    return structs.replace(one, id=other.id) == other


def _declared_tokens(
    files: Files, settings: dict[str, Any], own: list[_Added]
) -> tuple[list[_Added], dict[str, _Added], list[_Added]]:
    """The tokens that other files add: those with ids, special ones with a role, and other special ones."""
    decoder = converted(settings, _Settings, _SETTINGS).added_tokens_decoder
    older = {} if decoder is not None else files.json("special_tokens_map.json", dict[str, Any]) or {}
    merged = settings | older
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    groups = [extra, older.get("extra_special_tokens") or older.get("additional_special_tokens")]
    unnamed = [_special(token) for group in groups if isinstance(group, list) for token in group]
    for group in groups:
        merged |= group if isinstance(group, dict) else {}
    named = {role: _special(token) for role, token in _with_roles(merged)}
    if decoder is not None:
        return [decoder[number] for number in sorted(decoder, key=int)], named, unnamed
    special = {token.content for token in (*named.values(), *unnamed)}
    numbered = files.json("added_tokens.json", dict[str, int]) or {}
    new = sorted(numbered.keys() - {token.content for token in own}, key=lambda text: (numbered[text], text))
    return [_Added(text, special=text in special) for text in new], named, unnamed


def _with_roles(settings: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for role in dict.fromkeys((*_ROLES, *settings)):
        if role.endswith("_token") and isinstance(settings.get(role), str | dict):
            yield role, settings[role]


def _special(token: object) -> _Added:
    fields = token if isinstance(token, dict) else {"content": token}
    return converted(fields | {"special": True}, _Added, _SETTINGS)


def _digest(ids: dict[str, int], first_new: int, size: int | None) -> str:
    """Saving a tokenizer again may change flags, roles and layout, and trainers append a token to pad with.

    None of that changes the text of an id that the model writes, so none of it counts.
    """
    pieces = sorted((piece for piece in ids if size is None or ids[piece] < size), key=ids.__getitem__)
    while pieces and ids[pieces[-1]] >= first_new and "pad" in pieces[-1].lower():
        pieces.pop()
    return hashlib.sha256(msgspec.json.encode([pieces, [ids[piece] for piece in pieces]])).hexdigest()[:16]


def _from_gguf(header: Header) -> bytes | None:
    # Imported here because the usual tokenizer needs no library.
    from logitline_protocol.gguf.tokenizer import UnknownTokenizer, tokenizer_json

    try:
        return tokenizer_json(header)
    except UnknownTokenizer as error:
        raise Unconvertible(str(error)) from None


def _from_transformers(
    files: Files, settings: dict[str, Any], config: dict[str, Any]
) -> tuple[bytes, dict[str, Any]]:
    """The older formats leave part of the tokenizer, and some special tokens, to a class of transformers."""
    import transformers

    paths = [path for name in (_WHOLE, *_OLDER_FORMATS, *_OTHER_PARTS) if (path := files.find(name))]
    name = "TokenizersBackend"
    if paths[0].name == "vocab.json":
        name = settings.get("tokenizer_class") or _CLASS_OF_FAMILY.get(str(config.get("model_type")), name)
    try:
        # AutoTokenizer would import torch.
        loader = getattr(transformers, name.removesuffix("Fast"))
        # The checkpoint chooses the class, and an Auto class would offer to run its code.
        tokenizer = loader.from_pretrained(paths[0].parent, trust_remote_code=False)
        return tokenizer.backend_tokenizer.to_str().encode(), dict(tokenizer.special_tokens_map)
    except Exception as error:  # tokenizers raises plain Exceptions for a broken file
        kind = LoadError if paths[0].suffix == ".json" else Unconvertible
        raise kind(
            f"{files.name} has a {paths[0].name} that cannot be converted, so save a {_WHOLE} there "
            f"or give --tokenizer: {one_line(error)}"
        ) from None
