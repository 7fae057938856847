"""The dashboard in real Chromium."""

import pytest

from tests.servers import REAL_MODEL, Endpoint, up, wait_until
from tests.system.browser import ENTER, chromium

pytestmark = pytest.mark.system

KEY = "right-key"
MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"


@pytest.fixture(scope="module")
def router():
    with up(REAL_MODEL, "--api-key", KEY, "--served-model-name", MARKUP, "--max-total-tokens", 2048) as server:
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
    assert [line for line in browser.take_console() if not ("/dashboard/data" in line and " 401 " in line)] == []


@pytest.fixture
def page(locked):
    locked.type("#key", KEY + ENTER)
    wait_until(lambda: locked.texts(".worker"))
    return locked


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
    page.run("document.querySelector('#chat-send').click()")
    wait_until(lambda: page.texts("#chat-send") == ["Send"])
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
