"""The dashboard in real Chromium."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import REAL_MODEL, Endpoint, Server, free_port, serve, up, wait_until
from tests.system.browser import ENTER, SHIFT, chromium

pytestmark = pytest.mark.system

KEY, ADMIN_KEY = "right-key", "admin-key"
MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"


@pytest.fixture(scope="module")
def router():
    flags = "--max-total-tokens=2048", "--context-length=256", "--slo=ttft=100s", f"--admin-api-key={ADMIN_KEY}"
    with up(REAL_MODEL, "--api-key", KEY, "--served-model-name", MARKUP, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        browser.command("/url", {"url": "about:blank"})
        browser.take_requested_urls()
        yield browser


@pytest.fixture
def locked(router, browser):
    browser.resize(1280, 900)
    browser.command("/url", {"url": router.url})
    wait_until(lambda: browser.texts("#key-form"))
    yield browser
    browser.run("sessionStorage.clear()")
    browser.command("/url", {"url": "about:blank"})
    urls = browser.take_requested_urls()
    assert urls and [url for url in urls if not url.startswith(f"{router.url}/") or KEY in url] == []
    # Chromium itself logs each refusal.
    assert [
        line for line in browser.take_console() if not re.search("/dashboard/data.* 401 |completions.* 400 ", line)
    ] == []


@pytest.fixture
def page(locked):
    locked.type("#key", KEY + ENTER)
    wait_until(lambda: locked.texts(".worker"))
    return locked


def stop_answer(page):
    page.run("document.querySelector('#chat-stop').click()")
    wait_until(lambda: not page.texts("#chat-stop"))


def typed(page):
    return page.run("return document.querySelector('#chat-text').value")


def test_nothing_is_shown_without_the_right_key(router, locked):
    assert router.call("/dashboard/data")[0] == 401
    locked.type("#key", "wrong-key" + ENTER)
    wait_until(lambda: locked.texts("#key-problem") == ["The router refused that key."])
    assert locked.texts("main") == [] and locked.texts("#model") == [""]
    locked.type("#key", KEY + ENTER)
    assert wait_until(lambda: locked.texts(".role h2")) == ["prefill", "decode"]
    locked.command("/refresh", {})
    assert wait_until(lambda: locked.texts(".worker .status")) == ["Healthy", "Healthy"]
    assert locked.texts("#key-form") == []


def test_chat_streams_and_markup_stays_text(page):
    question = f"Repeat this: {MARKUP}"
    page.type("#chat-text", question + ENTER)
    wait_until(lambda: any(page.texts(".message.assistant")), 120)
    stop_answer(page)
    assert page.texts(".message.user") == [question] and page.texts(".message.bad") == []
    assert page.texts("#model") == [MARKUP]
    assert page.run("return [document.querySelectorAll('b, img[onerror]').length, document.title]") == [0, "Baton"]


def test_a_request_appears_as_a_bar_and_in_the_plots(router, page):
    Endpoint(router.url, KEY).generate("A walrus", max_new_tokens=3, ignore_eos=True)
    bar = "[...document.querySelectorAll('#requests tr:first-child .bar span')]"
    stages = ["queue", "prefill", "transfer", "decode", "other"]
    wait_until(lambda: page.run(f"return {bar}.map(e => e.className)") == stages)
    wait_until(lambda: len(page.texts(".plot path.dots")) == 4)
    assert "of their time" in page.texts("#bottleneck")[0] and "walrus" not in page.texts("body")[0]
    page.resize(360, 800)
    wait_until(lambda: page.run("const root = document.documentElement; return root.scrollWidth <= root.clientWidth"))


def test_the_share_within_the_slo_is_shown(router, page):
    Endpoint(router.url, KEY).generate("A", max_new_tokens=2)
    wait_until(lambda: page.texts("#slo") == ["100% of the last minute's requests were within ttft=100s"])


def test_code_keeps_its_lines_and_text_finds_its_direction(page):
    page.run("const real = fetch; fetch = (url, options) => (window.body ??= options.body, real(url, options))")
    lines = ["مرحبا Baton اليوم", "```python", "if a:", "    b()", "```"]
    page.type("#chat-text", (SHIFT + ENTER + SHIFT).join(lines) + ENTER)
    assert wait_until(lambda: page.texts(".message.user code")) == ["if a:\n    b()"]
    assert page.run("return JSON.parse(window.body).messages[0].content") == "\n".join(lines)
    directions = "[...document.querySelector('.message.user').children].map(e => getComputedStyle(e).direction)"
    assert page.run(f"return {directions}") == ["rtl", "ltr"]
    stop_answer(page)


def test_nothing_that_is_typed_is_lost_and_a_cut_answer_says_so(router, page):
    admin = Endpoint(router.url, ADMIN_KEY)
    admin.ok("/pause_generation", {"mode": "in_place"})
    page.type("#chat-text", "First")
    page.run("const send = document.querySelector('#chat-send'); send.click(); send.click()")
    page.type("#chat-text", "Second" + ENTER)
    wait_until(lambda: "paused" in page.texts("#bottleneck")[0] and "Not serving" in page.texts("#connection")[0])
    assert page.texts(".message.user") == ["First"] and typed(page) == "Second" and page.texts("#chat-stop")
    stop_answer(page)
    admin.ok("/continue_generation", b"")
    assert page.texts(".message.note") == ["You stopped the answer."] and typed(page) == "Second"


def test_a_small_context_still_gives_answers(page):
    for count in (1, 2):  # each question fills all but a few tokens, so the first turn has to go
        page.run("document.querySelector('#chat-text').value = arguments[0]", "Go on counting: " + "1," * 108)
        page.type("#chat-text", ENTER)
        wait_until(lambda count=count: sum("token limit" in each for each in page.texts(".note")) == count, 120)
    assert all(page.texts(".message.assistant")) and len(page.texts(".message.assistant")) == 2
    assert "no longer sees the oldest turn" in page.texts(".message.note")[1] and not page.texts(".message.bad")


def test_a_selection_and_an_opened_request_outlast_refreshes(router, page):
    client = Endpoint(router.url, KEY)
    client.generate("A", max_new_tokens=2)
    wait_until(lambda: page.texts("#requests summary"))
    page.type("#requests summary", ENTER)
    [figures] = page.texts("#requests details[open] p")
    page.run("getSelection().selectAllChildren(document.querySelector('.address'))")
    newest = page.texts("#requests td")[0]
    client.generate("B", max_new_tokens=2)
    wait_until(lambda: page.texts("#requests td")[0] != newest)
    time.sleep(1.1)
    assert page.run("return getSelection().toString()") == page.texts(".address")[0]
    assert "other" in figures and len(page.texts("#requests details[open] p")) == 1


def test_the_top_sentence_states_each_outage_and_chat_works_once_it_is_over(tiny_model, browser):
    def headline_has(words):
        return wait_until(lambda: words in "".join(browser.texts("#bottleneck.outage")), 30)

    with serve(tiny_model, "--context-length=64") as worker, Server("route", "--worker-urls", worker.url) as router:
        router.ok("/remove_worker", {"url": worker.url})
        browser.command("/url", {"url": router.url})
        headline_has("No worker can serve: none has been added")
        router.ok("/workers", {"url": (absent := f"http://127.0.0.1:{free_port()}")})
        browser.type("#chat-text", "Hello" + ENTER)  # it waits for a worker
        wait_until(lambda: browser.texts("#chat-stop"))
        router.ok("/workers", {"url": worker.url})
        wait_until(lambda: any(browser.texts(".message.assistant")) and not browser.texts("#chat-stop"), 60)
        router.ok("/remove_worker", {"url": absent})
        worker.ok("/drain", b"")
        headline_has("it is draining")
        os.kill(worker.process.pid, signal.SIGKILL)
        wait_until(lambda: browser.texts(".worker p.bad") != ["it is draining"])
        headline_has(f"the unified worker at {worker.url} is out")
        assert browser.texts("#connection.bad") and browser.texts(".worker .status") == ["Out of rotation"]
    headline_has("The router is not answering")
    browser.command("/url", {"url": "about:blank"})
    browser.take_requested_urls(), browser.take_console()


def test_waiting_for_kv_is_not_running_and_a_draining_router_says_so(tiny_model, browser):
    role = ("--disaggregation-bootstrap-port", free_port(), "--disaggregation-mode")
    with (
        serve(tiny_model, *role, "prefill") as prefill,
        serve(tiny_model, *role, "decode") as decode,
        Server("route", "--prefill", prefill.url, "--decode", decode.url, "--handoff=always") as router,
        ThreadPoolExecutor() as threads,
    ):
        router.generate([5], max_new_tokens=1)
        browser.command("/url", {"url": router.url})
        prefill.ok("/pause_generation", {"mode": "in_place"})
        try:
            answer = threads.submit(router.generate, [6, 7, 8], max_new_tokens=2, ignore_eos=True)
            wait_until(lambda: browser.texts(".decode dl div")[:2] == ["Running0", "Awaiting KV1"], 30)
            router.process.terminate()
            wait_until(lambda: "The router is draining" in "".join(browser.texts("#bottleneck.outage")), 30)
        finally:
            prefill.ok("/continue_generation", b"")
        assert answer.result()["meta_info"]["completion_tokens"] == 2
    browser.command("/url", {"url": "about:blank"})
    browser.take_requested_urls(), browser.take_console()
