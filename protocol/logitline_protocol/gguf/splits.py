"""How a byte-level tokenizer cuts a text into words. A GGUF file keeps only a name for that."""

from typing import Any, NamedTuple

from tokenizers import Regex, pre_tokenizers

_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


class Split(NamedTuple):
    pattern: str = ""  # GPT-2's if there is none
    lone_digits: bool = False  # which are cut out first
    composes: bool = False  # normalizes to NFC
    prefers_words: bool = False  # a word that is a token is that token, whatever the merges say
    adds_bos: bool = False  # where the file does not say

    def pre_tokenizer(self) -> Any:
        steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if self.lone_digits else []
        if self.pattern:
            steps.append(pre_tokenizers.Split(Regex(self.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.pattern))
        return pre_tokenizers.Sequence(steps)


def _by_letters(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: int, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    # The converter gives Granite 3 the last name, though unlike Refact it does not cut out digits.
    "gpt-2 phi-2 refact": Split(),
    "olmo mpt": Split(composes=True),
    "smollm starcoder": Split(lone_digits=True),
    "dbrx": Split(_by_letters(3)),
    "smaug-bpe": Split(_by_letters(3), prefers_words=True),
    "llama-bpe llama3 llama-v3": Split(_by_letters(3), prefers_words=True, adds_bos=True),
    "qwen2 deepseek-r1-qwen": Split(_by_letters(1), composes=True),
    "qwen35": Split(_by_letters(1, r"\p{L}\p{M}"), composes=True),
    "tekken": Split(_by_case(1), prefers_words=True, adds_bos=True),
    "gpt-4o": Split(_by_case(3, f"{_SUFFIX}?"), prefers_words=True),
}
SPLITS = {name: split for names, split in _BY_NAMES.items() for name in names.split()}
