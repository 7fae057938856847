"""`baton bench --trace` against a server that misbehaves as each prompt tells it to."""

import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from baton.cli import make_parser
from baton.errors import SetupError
from tests.servers import BATON, wait_until

MARKUP = "<script>[/bold]\x1b[2J"
TOKEN, DONE = 'data: {"choices": [{"text": "a"}]}\n\n', "data: [DONE]\n\n"
REPLIES = {
    "long": (400, json.dumps({"error": {"message": "the request exceeds the available context size"}})),
    "refuse": (503, json.dumps({"error": {"message": f"{MARKUP} 17"}})),
    "break": (200, TOKEN),
    "short": (200, TOKEN + DONE),
    "garble": (200, "data: {\n\n"),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": MARKUP}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.prompts.append(body["prompt"])
        order = body["prompt"].split()[-1]
        if order == "release":
            self.server.released.set()
        if order == "hold" and not self.server.released.wait(60):
            order = "refuse"
        self.reply(*REPLIES.get(order, (200, TOKEN * (body["max_tokens"] + 1) + DONE)))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.prompts, server.released = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.released.set()
        server.shutdown()


def start(server, folder, orders, *flags):
    rows = [f"{arrival_s},{order},3" for arrival_s, order in orders]
    (folder / "trace.csv").write_text("\n".join(["time,prompt,max_tokens", *rows]))
    command = [*BATON, "bench", "--url", server.url, "--trace", "trace.csv", "--slo", "ttft=99s", *flags]
    return subprocess.Popen(command, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_sending_waits_for_no_answer_and_failures_are_misses(server, tmp_path):
    orders = [(0, "hold"), *((0, order) for order in REPLIES), (0.1, "release")]
    output, progress = start(server, tmp_path, orders, "--json").communicate()
    (result,) = json.loads(output)["results"]
    assert (result["requests"], result["completed"], result["within_slo_share"]) == (7, 2, 2 / 7)
    assert result["misses"] == {
        "too long for the server": 1,
        "error 503: <script>[/bold] [NJ N": 1,
        "the stream broke off": 1,
        "the answer ended early (is ignore_eos honoured?)": 1,
        "error 500: the server answered b' {\\n'": 1,
    }
    assert "7/7" in progress


def test_a_servers_text_stays_text_and_no_run_repeats_a_prompt(server, tmp_path):
    flags = ("--url", server.url.replace("127.0.0.1", "localhost"), "--report", "report.html")
    table, _ = start(server, tmp_path, [(0, "refuse"), (0, "long"), (0, "answer")], *flags).communicate()
    page = (tmp_path / "report.html").read_text()
    assert "[/bold]" in table and "\x1b" not in table and "--scale-lengths" in table
    assert "&lt;script&gt;" in page and "<script" not in page and page.count("<svg") == 4
    assert len({prompt.split()[0] for prompt in server.prompts if prompt.endswith("answer")}) == 2


def test_ctrl_c_reports_what_has_been_measured(server, tmp_path):
    process = start(server, tmp_path, [(0, "answer"), (1, "hold"), (999, "answer")], "--json", "--report=report.html")
    wait_until(lambda: len(server.prompts) == 3, 60)  # with the warm-up
    process.send_signal(signal.SIGINT)
    (result,) = json.loads(process.communicate()[0])["results"]
    assert (process.returncode, result["completed"], result["unfinished"]) == (130, 1, 2)
    assert "interrupted" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("flag", ["--num-prompts=1.5", "--num-prompts=0", "--request-rate=nan", "--scale-lengths=x"])
def test_a_bad_number_is_refused_with_what_would_do(flag, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args(["bench", flag])
    assert "number above 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--slo ttft=1s", "--slo does nothing without --trace"),
        ("--report r.html", "--report does nothing without --trace"),
        ("--trace t.csv --rounds 3", "--rounds does nothing with --trace"),
        ("--trace t.csv --report t.csv", "overwrite the trace"),
        ("--trace t.csv --report missing/r.html", "cannot write"),
        ("--trace t.csv", "cannot read t.csv"),
    ],
)
def test_mistakes_are_refused_before_anything_is_sent(server, flags, message):
    arguments = make_parser().parse_args(["bench", "--url", server.url, *flags.split()])
    with pytest.raises(SetupError, match=message):
        arguments.run(arguments)
    assert not server.prompts
