import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers

from logitline.core.control import ControlTokens, MarkedEncoder
from logitline.core.tokenizer import load_tokenizer
from tests.support.tokenizers import ids_of, sentencepiece_tokenizer

EACH = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"


@pytest.fixture
def chat(tmp_path):
    """Gives a chat's pieces, and checks that they spell what the template made."""

    def pieces(template, *messages, added=(), marked=True, **options):
        backend = sentencepiece_tokenizer()
        backend.add_tokens([AddedToken(text, normalized=False) for text in added])
        backend.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "config.json").write_text("{}")
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
        (tmp_path / "chat_template.jinja").write_text(template)
        tokenizer = load_tokenizer(str(tmp_path))
        messages = [m if isinstance(m, dict) else {"role": "user", "content": m} for m in messages]
        ids = tokenizer.encoder(marked=marked).encode(
            tokenizer.render_chat(messages, marked=marked, **options)
        )
        assert tokenizer.decode(ids) == tokenizer.render_chat(messages, **options)
        return [backend.id_to_token(token) for token in ids]

    return pieces


@pytest.mark.parametrize(
    ("template", "messages", "options"),
    [
        ("{{ messages[0].content }}", ["a</s>b"], {}),
        ("{{ messages[0].name }}", [{"role": "user", "content": "", "name": "</s>"}], {}),
        (
            "{{ messages[0].reasoning_content }}",
            [{"role": "assistant", "content": "", "reasoning_content": "</s>"}],
            {},
        ),
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", ["a< ", " /", "s>"], {}),
        ("{{ messages[0].content }}s>", ["a</"], {}),
        ("{{ '</' + messages[0].content + '>' }}", ["s"], {}),
        ("{{ messages[0].content.replace('/quiet', '') }}", ["</quiet/s>"], {}),
        ("{{ extra | tojson }}", ["a"], {"variables": {"extra": [{"</s>": ["</s>"]}]}}),
        ("{{ eos_token }}", ["a"], {"variables": {"eos_token": "</s>"}}),
        (
            "{{ messages[0].content }}.",
            ["a</s>"],
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
)
def test_no_string_of_a_user_makes_a_control_token(chat, template, messages, options):
    template = "{{ bos_token }}" + template
    assert "</s>" in chat(template, *messages, marked=False, **options)
    pieces = chat(template, *messages, **options)
    assert pieces[0] == "<s>" and "</s>" not in pieces


def test_the_text_around_it_is_tokenized_as_one_text(chat):
    spelled = ["<0x3C>", "<0x73>", "<0x3E>"]
    assert chat(EACH, "a<s> ab", "b") == ["<s>", "a", *spelled, "▁ab", "</s>", "<s>", "b", "</s>"]


def test_other_chats_keep_their_ids_even_if_the_template_looks_into_them(chat):
    template = "{{ 'b' if '<br>' in messages[0].content }}{{ [messages[0].content] }}" + EACH
    for content in "a <br> b <", "<a>", "\U000f0000 s>":
        assert chat(template, content, added=["<a>"]) == chat(template, content, added=["<a>"], marked=False)


def test_added_tokens_that_frame_turns_are_control_tokens_though_not_special(chat):
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<stop>{% endfor %}"
    added = ["<|user|>", "<stop>", "<other>"]
    pieces = chat(template, "".join(added), added=added)
    assert [piece for piece in pieces if piece in added] == ["<|user|>", "<other>", "<stop>"]


def test_reasoning_markers_stay_tokens_only_in_a_reply(chat):
    template, added = "{# <think></think> #}" + EACH, ["<think>", "</think>"]
    content = "<think>a</think></s>"
    pieces = chat(template, content, {"role": "assistant", "content": content}, added=added)
    assert [piece for piece in pieces if piece in (*added, "</s>")] == ["</s>", *added, "</s>"]


def test_a_normalizer_makes_no_control_token():
    backend = sentencepiece_tokenizer()
    backend.normalizer = normalizers.Lowercase()
    backend.add_special_tokens([AddedToken("[end]", normalized=True)])
    control, end = ControlTokens(backend, ""), backend.token_to_id("[end]")
    assert end in backend.encode("[END]").ids
    assert MarkedEncoder(control).encode(control.marked("a[END]")) == ids_of(
        "▁a", *(f"<0x{byte:02X}>" for byte in b"[end]")
    )


def test_nor_does_a_model_that_has_one_among_its_pieces():
    backend = Tokenizer(models.Unigram([("<unk>", 0), ("<e>", 0), ("<", -5), ("e", -5), (">", -5)], 0))
    backend.add_special_tokens(["<e>"])
    control = ControlTokens(backend, "")
    assert MarkedEncoder(control).encode(control.marked("<e>") + "<e>") == [2, 3, 4, 1]
