"""What a checkpoint's small JSON files would say of a GGUF file's tokens. A worker reads the maths itself."""

from typing import Any

from logitline_protocol.gguf.header import Header
from logitline_protocol.gguf.tokens import ADDED, read_tokens, role_id

# A file names one end id, or few, where its source listed more. So llama.cpp too knows these by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def saved_as(header: Header, file: str) -> dict[str, Any] | None:
    match file:
        case "config.json":
            return _config(header)
        case "tokenizer_config.json":
            return _tokenizer_config(header)
        case "generation_config.json":
            return {name: header.metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    return None


def _config(header: Header) -> dict[str, Any]:
    tokens = read_tokens(header)
    ends = {token.text: token.id for token in tokens if token.type in ADDED and token.text in _ENDS}
    if "<|return|>" in ends:  # in gpt-oss, the other only ends one of a reply's messages
        ends.pop("<|end|>", None)
    named = (role_id(header, role) for role in ("eos", "eot", "eom"))
    size = len(header.get("tokenizer.ggml.tokens", list, []))
    return {
        "model_type": header.architecture,
        "vocab_size": size or header.get(f"{header.architecture}.vocab_size", int),
        "eos_token_id": [*(end for end in named if end is not None), *ends.values()],
    }


def _tokenizer_config(header: Header) -> dict[str, Any]:
    texts = {token.id: token.text for token in read_tokens(header)}
    named = {name: texts[id_] for name, role in _ROLES.items() if (id_ := role_id(header, role)) in texts}
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: source for name, key in keys.items() if (source := header.get(key, str, ""))}
    return named | {"chat_template": templates}
