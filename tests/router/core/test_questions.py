from types import SimpleNamespace

import pytest

from logitline.core.questions import QuestionEncoder
from logitline.core.tokenizer import load_tokenizer
from tests.support.tokenizers import ids_of, sentencepiece_tokenizer


def labels(tokenizer, prompt, texts):
    service = SimpleNamespace(tokenizer=tokenizer, check_tokens=lambda ids: None)
    return [list(label) for label in QuestionEncoder(service, marked=True).labels(prompt, texts)]


@pytest.mark.parametrize("prompt", ["b\n", "b" * 50 + "</s>", "b "])
def test_a_label_gets_no_space_that_its_prompt_does_not_give_it(tmp_path, prompt):
    sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("{}")
    assert labels(load_tokenizer(str(tmp_path)), prompt, ["a", " ab"]) == [ids_of("a"), ids_of("▁ab")]


@pytest.mark.parametrize(
    ("model", "prompt", "space"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "options.<|im_end|>\n<|im_start|>assistant\n", ""),
        ("openai-community/gpt2", "Is it?\nAnswer Yes or No.\nAnswer:", " "),
    ],
)
def test_byte_level_labels_are_what_they_are_alone(model, prompt, space):
    tokenizer = load_tokenizer(model)
    texts = [
        space + text for text in ["Yes", "10", " a", "  a", "\na", "\n", " ", "\ta", "'s", ":)", "é🦊", "<b>"]
    ]
    assert labels(tokenizer, prompt, texts) == [tokenizer.encode(text, False) for text in texts]
