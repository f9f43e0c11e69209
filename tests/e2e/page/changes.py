"""Changes under an open page that take long to stage. pytest collects this file only when it is named."""

from playwright.sync_api import expect

from logitline_protocol.fake import FINGERPRINT, loaded_fingerprint
from tests.e2e.page.oracle import complete, total
from tests.support.server import fake_engines, serve
from tests.support.training import write_adapter


def test_a_broken_config_is_shown_until_an_edit_brings_other_weights_under_the_same_name(tab):
    config = {"model": "openai-community/gpt2", "replicas": [fake_engines("--vocab", 50_257)]}
    with serve(config) as server:
        tab.open(server.url).run("Once", max_tokens=1, seed=1)
        tab.go("Replicas")
        server.write_config(config | {"pause_mod": "keep"})
        expect(tab.error).to_contain_text("not taken")
        expect(tab.error).to_contain_text("pause_mod")
        expect(tab.figure("Serving")).to_have_text("1 of 1")
        server.write_config(config | {"replicas": [fake_engines("--vocab", 50_257, "--fingerprint", "beef")]})
        expect(tab.error).to_be_hidden()
        expect(tab.figure("Fingerprint")).to_have_text(["beef"])
        tab.go("Generate")
        tab.press("More")
        expect(tab.error).to_contain_text("model has changed")


def test_the_picker_follows_the_adapters(tab, server, tmp_path):
    options = tab.open(server.url).field("model").locator("option")
    server.ok("/v1/load_lora_adapter", {"lora_name": "judge", "lora_path": write_adapter(tmp_path, "judge")})
    try:
        expect(options).to_have_text(["base", "poet", "judge"])
        tab.field("model").select_option("judge")
        tab.run("Once", max_tokens=3, seed=1)
        logprobs = complete(server, "Once", max_tokens=3, seed=1, model="judge")["logprobs"]["token_logprobs"]
        expect(tab.figure("Total logprob")).to_have_text(total(logprobs))
    finally:
        server.ok("/v1/unload_lora_adapter", {"lora_name": "judge"})
    expect(options).to_have_text(["base", "poet", "judge (not loaded)"])
    tab.press("More")
    expect(tab.error).to_contain_text("Model: this server has")


def test_weights_that_change_in_mid_reply_get_a_row_of_their_own(tab, gpt2, tmp_path):
    tab.open(gpt2.url).start("Once", max_tokens=8000, seed=1)
    expect(tab.tokens.first).to_be_visible()
    gpt2.ok("/update_weights_from_disk", {"model_path": str(tmp_path), "keep_requests": True})
    complete(gpt2, "Beside it", max_tokens=5, ignore_eos=True)  # so it has had steps under the new weights
    gpt2.ok("/abort_request", {"abort_all": True})
    expect(tab.status).to_have_text("The server aborted it")
    expect(tab.figure("Fingerprint")).to_have_text([FINGERPRINT, loaded_fingerprint(str(tmp_path))])


def test_a_reload_in_mid_reply_keeps_what_had_come(tab, slow):
    tab.open(slow.url).start("Once", max_tokens=8000, seed=1)
    expect(tab.tokens.nth(3)).to_be_visible()
    shown = tab.tokens.all_text_contents()
    tab.page.evaluate(
        "import('./static/js/storage.js').then((s) => s.loadRuns())"
    )  # waits for earlier writes
    tab.reload()
    kept = tab.tokens.all_text_contents()
    assert kept and kept[: len(shown)] == shown[: len(kept)]
    assert tab.status.inner_text() in ("The page was left", "It broke off")
    expect(tab.button("More")).to_be_enabled()
