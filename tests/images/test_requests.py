"""Images through the API."""

import asyncio
import base64
import struct
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import numpy as np
import pytest
from PIL import Image

import baton
from baton import limits
from baton.api.media import read_source
from baton.api.python.arguments import as_data_url
from baton.errors import RequestError
from baton.images import preprocessor
from tests.images.reference import draw, saved
from tests.servers import serve, together, up

CHAT = "/v1/chat/completions"
IMAGE, OTHER = draw(50, 41), draw(50, 41, seed=1)
URL, OTHER_URL = as_data_url(IMAGE), as_data_url(OTHER)
TEXT = "What does <image> show?"
GREEDY = {"temperature": 0, "max_new_tokens": 6}


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/slow":
            self.rfile.read(1)  # until the client leaves
            return
        self.send_response({"/moved": 302, "/missing": 404}.get(self.path, 200))
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        with suppress(OSError):
            while self.path == "/endless":
                self.wfile.write(bytes(2**20))
            self.wfile.write(saved(IMAGE))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def files():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def worker(vision_model):
    with serve(vision_model, "--allowed-media-domains", "127.0.0.1", "--max-total-tokens", 8192) as server:
        yield server


def ask(server, image_data, text=TEXT, **fields):
    body = {"text": text, "image_data": image_data, "sampling_params": GREEDY, "return_logprob": True}
    return server.ok("/generate", body | fields)


def scores(reply):
    return [tuple(entry[:2]) for entry in reply["meta_info"]["output_token_logprobs"]]


def chat(*parts):
    content = [{"type": "image_url", "image_url": {"url": URL}} if part is IMAGE else text(part) for part in parts]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0, "logprobs": True}


def text(words):
    return {"type": "text", "text": words}


def test_generate_and_chat_match_transformers(worker, reference):
    prompt = "See<image> and <image>\n"
    tokens, expected = reference(prompt, [IMAGE, OTHER])
    reply = ask(worker, [URL, OTHER_URL], prompt, logprob_start_len=0)
    found = reply["meta_info"]["input_token_logprobs"]
    assert [entry[1] for entry in found] == tokens
    assert [entry[0] for entry in found[1:]] == pytest.approx(expected[range(len(tokens) - 1), tokens[1:]], abs=0.02)

    body = chat("Look: ", IMAGE, "What", " is it?")
    tokens, expected = reference("user: Look: <image>What is it?<|im_end|>\nassistant:", [IMAGE])
    reply = worker.ok(CHAT, body)
    assert reply["usage"]["prompt_tokens"] == len(tokens)
    assert reply["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(expected[-1].max(), abs=0.02)


def test_images_in_the_other_dialects_and_in_tool_results(worker):
    def text_of(path, **body):
        reply = worker.ok(path, body | {"seed": 1, "max_tokens": 8, "max_output_tokens": 8})
        return (
            reply["choices"][0]["message"]["content"]
            if path == CHAT
            else (reply.get("output") or [reply])[0]["content"][0]["text"]
        )

    def in_each_dialect(url):
        called, source = {"name": "look", "arguments": "{}"}, {"type": "base64", "data": url.partition(",")[2]}
        messages = [{"role": "assistant", "tool_calls": [{"id": "a", "function": called}]}]
        messages.append({"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url", "image_url": url}]})
        items = [{"type": "function_call", "call_id": "a", **called}]
        items.append(
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": url}]}
        )
        result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": source}]}
        turns = [{"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}]
        turns.append({"role": "user", "content": [result]})
        return {
            text_of(CHAT, messages=messages),
            text_of("/v1/responses", input=items),
            text_of("/v1/messages", messages=turns),
        }

    texts, others = in_each_dialect(URL), in_each_dialect(OTHER_URL)
    assert len(texts) == len(others) == 1 and texts != others


def test_only_the_same_image_hits_the_cache(worker):
    first, again, other = (ask(worker, url, cache_salt="own") for url in (URL, URL, OTHER_URL))
    assert [bool(reply["meta_info"]["cached_tokens"]) for reply in (first, again, other)] == [False, True, False]
    assert scores(first) == scores(again) != scores(other)


def test_a_second_image_keeps_the_prefix_before_it(worker):
    first = ask(worker, URL, cache_salt="second")["meta_info"]["prompt_tokens"]
    longer = TEXT + " And <image>?"
    added, other, swapped = (
        ask(worker, urls, longer, cache_salt="second") for urls in ([URL, OTHER_URL], [URL, URL], [OTHER_URL, URL])
    )
    for reply in (added, other):
        assert first - 16 <= reply["meta_info"]["cached_tokens"] < first + 8
    assert swapped["meta_info"]["cached_tokens"] == 0
    assert scores(other) == scores(ask(worker, [URL, URL], longer, cache_salt="unshared")) != scores(added)


def test_every_way_to_give_an_image_gives_one_answer(worker, files):
    expected, other = scores(ask(worker, URL)), scores(ask(worker, OTHER_URL))
    for image_data in ([URL], [[URL]], base64.encodebytes(saved(IMAGE, "BMP")).decode(), f"{files.url}/image.png"):
        assert scores(ask(worker, image_data)) == expected
    replies = ask(worker, [OTHER_URL, None, [URL]], [TEXT, "No image", TEXT])
    assert [scores(reply) for reply in replies] == [other, scores(ask(worker, None, "No image")), expected]
    assert scores(ask(worker, as_data_url(saved(IMAGE, "TIFF")))) == expected
    grey = IMAGE.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert scores(ask(worker, as_data_url(saved(deep)))) == scores(ask(worker, as_data_url(grey)))
    for kind in ("JPEG", "WEBP", "GIF", "AVIF"):
        assert scores(ask(worker, as_data_url(saved(IMAGE, kind))))


def test_the_split_with_chunks_and_stages_changes_no_bit(worker, vision_model):
    with up(vision_model, "--chunked-prefill-size", 24, "--pp-size", 2, "--max-total-tokens", 4096) as split:
        replies = together(lambda url: ask(split, url), [URL, OTHER_URL])
    assert [scores(reply) for reply in replies] == [scores(ask(worker, url)) for url in (URL, OTHER_URL)]
    assert all(reply["meta_info"]["transferred_tokens"] for reply in replies)


def test_an_engine_of_two_ranks_reads_files(worker, vision_model, tmp_path):
    (path := tmp_path / "image.png").write_bytes(saved(IMAGE))
    expected = scores(ask(worker, URL))
    with baton.Engine(vision_model, backend="cpu", tp_size=2, max_total_tokens=1024) as engine:
        for source in (path, path.as_uri(), IMAGE, [saved(IMAGE)]):
            reply = engine.generate(TEXT, GREEDY, image_data=source, return_logprob=True)
            assert list(map(list, scores(reply))) == list(map(list, expected))
    for source in (str(path), path.as_uri()):
        assert worker.call("/generate", {"text": TEXT, "image_data": source})[0] == 400


def test_a_placeholder_in_a_message_stays_text(worker):
    plain, literal = (worker.ok(CHAT, chat(words, IMAGE))["usage"] for words in ("<table> tag", "<image> tag"))
    assert plain["prompt_tokens"] == literal["prompt_tokens"]
    assert worker.ok(CHAT, chat("<ima", "ge>", IMAGE, "<image>"))
    body = chat(IMAGE) | {"continue_final_message": True}
    assert worker.ok(CHAT, body | {"messages": [*body["messages"], {"role": "assistant", "content": "An <image>"}]})


def claiming(width, height):
    """A PNG whose header alone is that large."""
    content, header = saved(IMAGE), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return as_data_url(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"image_data": [URL, URL]}, "2 images for a prompt with 1 of <image>"),
        ({"image_data": None}, "0 images for a prompt with 1 of <image>"),
        ({"text": [TEXT] * 3, "image_data": [URL, URL]}, "2 entries for 3 prompts"),
        ({"image_data": "é?"}, "not base64"),
        ({"image_data": as_data_url(saved(IMAGE, "TGA"))}, "none of PNG, JPEG"),
        ({"image_data": as_data_url(saved(IMAGE)[:2000])}, "damaged image"),
        ({"image_data": claiming(9000, 9000)}, "limit of 67108864 pixels"),
        ({"image_data": claiming(90000, 90000)}, "limit of 67108864 pixels"),
        ({"image_data": claiming(20000, 1)}, "16384 along a side"),
        ({"text": "<image>" * 33, "image_data": list(map(str, range(33)))}, "limit of 32 images"),
        ({"text": "<image>" * 33, "image_data": [URL] * 33}, "context length"),
        ({"image_data": URL, "session_history": []}, "session_params"),
        ({"image_data": URL, "text": None, "input_embeds": [[0.0] * 64]}, "input_embeds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(worker, fields, words):
    status, reply = worker.call("/generate", {"text": TEXT} | fields)
    assert status == 400 and words in reply["error"]["message"]


def fetch(source, hosts):
    return asyncio.run(read_source(source, "image_data", hosts, allows_paths=False))


@pytest.mark.parametrize(
    ("path", "words"),
    [("/moved", "redirects are not"), ("/missing", "404"), ("/endless", "limit of 20971520"), ("/slow", "seconds")],
)
def test_a_download_is_bounded(files, path, words, monkeypatch):
    if path == "/slow":
        monkeypatch.setattr(limits, "MAX_IMAGE_FETCH_SECONDS", 0.1)
    with pytest.raises(RequestError, match=words):
        fetch(files.url + path, ["127.0.0.1"])
    assert "/elsewhere" not in files.asked


@pytest.mark.parametrize(
    "url",
    [
        "https://other.invalid/a.png",
        "https://sub.images.invalid/a.png",
        "https://images.invalid.other.invalid/a.png",
        "https://images.invalid@other.invalid/a.png",
        "ftp://images.invalid/a.png",
        "http://[images.invalid/a.png",
        "http:///a.png",
    ],
)
def test_no_other_host_is_dialled(url, monkeypatch):
    monkeypatch.setattr(aiohttp, "ClientSession", lambda **options: pytest.fail("it was about to connect"))
    with pytest.raises(RequestError, match="send the image as a data URL"):
        fetch(url, ["images.invalid"])


def test_without_pillow_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(preprocessor, "find_spec", lambda name: None)
    with pytest.raises(RequestError, match=r'pip install "\.\[images\]"'):
        preprocessor.check_pillow("image_data")
