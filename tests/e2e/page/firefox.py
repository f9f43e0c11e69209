"""The main path in Firefox. pytest collects this file only when it is named."""

from tests.e2e.page.oracle import complete, scored, total
from tests.support.agent import END, call
from tests.support.firefox import firefox

SUBMIT, TOTALS = "[data-part=submit]", ".stretch dl > :nth-child(2) dd"


async def test_the_main_path(server, tmp_path):
    async with firefox(tmp_path) as tab:

        async def go(view):
            await tab.open(f"{server.url}/#{view}")
            await tab.until(f"document.querySelector('[data-view={view}]:not([hidden])')")

        await go("generate")
        for name, value in {"text": "Once", "max_tokens": "6", "seed": "3"}.items():
            await tab.fill(f"[name={name}]", value)
        await tab.click(SUBMIT)
        first = complete(server, "Once", max_tokens=6, seed=3)["logprobs"]
        assert await tab.texts(".token") == first["tokens"]
        assert await tab.texts(TOTALS) == [total(first["token_logprobs"])]
        assert await tab.evaluate("all('path').some((path) => path.getBoundingClientRect().height > 10)")
        await tab.click(".token", 2)
        await tab.click("button.bar", 5)
        branch = await tab.texts(".token")
        assert branch[:3] == [*first["tokens"][:2], list(first["top_logprobs"][2])[5]] and len(branch) == 9
        await tab.click("[data-part=back]")
        await tab.reload()
        await tab.until("all('.token').length")
        assert await tab.texts(".token") == first["tokens"]
        await tab.click("[data-part=forward]")
        assert await tab.texts(".token") == branch

        text = "I like 😀 and 語"
        for view, models in ("score", [None]), ("compare", [None, "poet"]):
            await go(view)
            await tab.fill("[name=text]", text)
            await tab.click(SUBMIT)
            assert await tab.texts(".block") == [text]
            assert await tab.texts(TOTALS) == [total(scored(server, text, model=model)) for model in models]

        thought, asked = "<think>It is north.</think>", call("Oslo", "temperature")
        server.says(thought + asked, after_result="Cold.")
        await go("chat")
        await tab.click("form summary")
        await tab.click("[data-part=exampleTool]")
        await tab.click(SUBMIT)
        await tab.fill("[data-part=results] textarea", "9")
        await tab.click(SUBMIT)
        assert (await tab.texts(".block"))[1:] == [thought, asked + END, "9", f"Cold.{END}"]

        await go("decide")
        await tab.click(SUBMIT)
        assert await tab.texts(".bar-label") == ["Yes", "No", "Negative", "Neutral", "Positive"]
        await go("replicas")
        assert await tab.texts(".state") == ["serving"]
        assert tab.problems == []
