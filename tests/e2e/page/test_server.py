"""The page follows the server: its key, its state, its address and its model."""

import json
import os
import signal
import subprocess
import sys

from playwright.sync_api import expect

from tests.e2e.page.oracle import total
from tests.support.proxy import proxy_to
from tests.support.server import wait_for

KEY = "open-sesame"


def test_the_files_need_no_key_and_come_with_a_strict_policy(server):
    with server.configured(api_key=KEY):
        policy = server.send("/").headers["Content-Security-Policy"]
        paths = ["/static/js/main.js", "/static/js/", "/static/../__init__.py"]
        assert [server.send(path).status for path in paths] == [200, 404, 404]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_the_key_box_comes_and_goes_with_the_servers_key_and_steals_no_typing(tab, server):
    box = tab.page.get_by_label("API key")
    with server.configured(api_key=KEY):
        tab.open(server.url)
        expect(box).to_be_focused()
        tab.run("Once", max_tokens=2, seed=1)
        expect(tab.error).to_contain_text("API key")
        tab.enter_key("wrong")
        expect(tab.page.get_by_text("refused that API key")).to_be_visible()
        tab.enter_key(KEY)
        expect(tab.error).to_be_hidden()
        tab.reload()
        tab.press("Generate")
        expect(tab.tokens).to_have_count(2)
        expect(box).to_be_hidden()
        tab.field("text").focus()
    with server.configured(api_key="another"):
        expect(box).to_be_visible()
        expect(tab.field("text")).to_be_focused()
    expect(box).to_be_hidden()
    expect(tab.header).to_contain_text("serving")


def test_the_code_repeats_the_request_without_holding_the_key(tab, server):
    with server.configured(api_key=KEY):
        tab.open(server.url, "Chat").enter_key(KEY)
        tab.run("""<b>it's</b> "$HOME" `id` \\n\n😀""", max_tokens=3)
        tab.view.get_by_text("This request as code").click()
        for language, interpreter in [("curl", "sh"), ("Python", sys.executable)]:
            tab.press(language)
            tab.part("copy").click()
            code = tab.part("code").text_content()
            wait_for(lambda code=code: tab.page.evaluate("navigator.clipboard.readText()") == code)
            assert KEY not in code
            printed = subprocess.check_output(
                [interpreter, "-c", code], env=os.environ | {"LOGITLINE_API_KEY": KEY}
            )
            entries = json.loads(printed)["choices"][0]["logprobs"]["content"]
            assert total(entry["logprob"] for entry in entries) == tab.figure("Total logprob").inner_text()


def test_a_stream_is_stopped_or_breaks_off_with_its_tokens_kept_and_the_replicas_show_it(tab, slow):
    tab.open(slow.url).start("Once", max_tokens=8000, seed=1)
    expect(tab.tokens.nth(3)).to_be_visible()
    tab.go("Replicas")
    expect(tab.view.get_by_role("article").filter(has_text="1 of 4")).to_have_count(1)
    tab.go("Generate")
    tab.press("Stop")
    expect(tab.status).to_have_text("You stopped it")
    expect(tab.error).to_be_hidden()
    slow.wait_until_idle()

    tab.start("Twice")
    expect(tab.blocks).to_contain_text("Twice")
    expect(tab.tokens.nth(3)).to_be_visible()
    (busy,) = (replica for replica in slow.ok("/status")["replicas"] if replica["in_flight"])
    os.kill(busy["pid"], signal.SIGKILL)  # these engines do not declare `exact`, so the reply cannot resume
    expect(tab.error).to_contain_text("replica")
    tab.settle()
    tab.reload()
    expect(tab.status).to_have_text("It broke off")
    expect(tab.part("cause")).to_contain_text("replica")
    assert tab.tokens.count() > 3
    tab.go("Replicas")
    expect(tab.view.get_by_text("Last lost")).to_be_visible()
    expect(tab.figure("Serving")).to_have_text("2 of 2")


def test_a_paused_server_is_named_and_its_reply_comes_at_the_resume(tab, server):
    with server.paused():
        tab.open(server.url).start("Once", max_tokens=3, seed=1)
        expect(tab.header).to_contain_text("paused")
        expect(tab.status).to_have_text("The server is paused")
        server.wait_for_requests(1)
    expect(tab.status).to_have_text("Reached max tokens")
    expect(tab.tokens).to_have_count(3)
    expect(tab.header).to_contain_text("serving")


def test_under_a_prefix_the_page_outlives_its_server_and_keeps_old_ids_from_a_new_model(tab, server, gpt2):
    with proxy_to(server) as proxy:
        tab.open(proxy.url).run("Once", max_tokens=3, seed=1)
        text = tab.text()
        assert f"'{proxy.url}/v1/completions'" in tab.part("code").text_content()
        proxy.upstream = None
        tab.press("More")
        expect(tab.error).to_contain_text("The server does not answer")
        expect(tab.header).to_contain_text("unreachable")
        proxy.upstream = gpt2
        expect(tab.error).to_be_hidden()
        expect(tab.header).to_contain_text("gpt2")
        expect(tab.field("model").locator("option")).to_have_text(["gpt2"])

        for go_on in lambda: tab.press("More"), lambda: tab.pick(1, 2):
            go_on()
            expect(tab.error).to_contain_text("model has changed")
        assert (len(tab.posted), tab.text()) == (1, text)
        expect(tab.part("summary")).to_contain_text("Written by base")
        tab.press("Generate")
        expect(tab.part("summary")).to_contain_text("Written by gpt2")
        tab.go("Chat")
        tab.press("Send")
        expect(tab.error).to_have_text(
            "This model has no chat template, so it cannot chat. Use Generate instead."
        )
        tab.go("Compare")
        expect(tab.part("alone")).to_be_visible()
