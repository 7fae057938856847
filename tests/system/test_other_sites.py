"""What a page of another site can make real Chromium send."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.servers import up
from tests.system.browser import chromium

pytestmark = pytest.mark.system

SCRIPT = """
const [url, done] = arguments;
const image = Object.assign(new Image(), {src: `${url}/flush_cache`, referrerPolicy: "no-referrer"});
const post = path => fetch(url + path, {method: "POST", mode: "no-cors", body: JSON.stringify({url: location.origin})});
Promise.allSettled([image.decode(), post("/pause_generation"), post("/workers")]).then(all => done(all[1].status));
"""


def test_another_page_changes_nothing(tiny_model, tmp_path):
    site = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=site.serve_forever, daemon=True).start()
    with site, up(tiny_model) as server, chromium() as browser:
        prompt = list(range(100, 133))
        server.generate(prompt, max_new_tokens=1)
        browser.command("/url", {"url": f"http://127.0.0.1:{site.server_port}/"})
        assert browser.command("/execute/async", {"script": SCRIPT, "args": [server.url]}) == "fulfilled"
        site.shutdown()
        assert len(server.ok("/workers")["workers"]) == 2 and not server.stats()["is_paused"]
        assert server.generate(prompt, max_new_tokens=1)["meta_info"]["cached_tokens"] == 32
