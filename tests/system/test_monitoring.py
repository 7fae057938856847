"""The files in deploy/, checked by Prometheus's and systemd's own tools."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

from tests.servers import Endpoint, free_port, up, wait_until
from tests.system.building import ROOT, run

pytestmark = pytest.mark.system

TOOLS = Path(sys.prefix, "prometheus/usr/bin")
RULES = ROOT / "deploy/alerts.yaml"


def test_systemd_accepts_the_unit(tmp_path):
    unit = (ROOT / "deploy/baton.service").read_text().replace("/opt/baton", sys.prefix)
    (tmp_path / "baton.service").write_text(unit)
    done = subprocess.run(["systemd-analyze", "verify", tmp_path / "baton.service"], capture_output=True, text=True)
    assert done.returncode == 0 and "baton.service" not in done.stderr, done.stderr


def test_each_alert_fires_on_its_condition_and_no_other(tmp_path):
    cases = {
        "BatonRouterDown": {'up{job="baton"}': "0x30"},
        "BatonWorkerLost": {"baton:worker_outages_total": "0x15 1x15"},
        "BatonWorkerDown": {"smg_worker_health": "0x30"},
        "BatonNoWorkerInRotation": {"baton:worker_in_rotation": "0x30"},
        "BatonRequestsFail": {'smg_http_requests_total{method="POST", status="502"}': "0+1x30"},
        "BatonSloMissed": {'baton:router_slo_requests_total{result="missed"}': "0+1x30"},
        "BatonKvCacheFull": {"sglang:token_usage": "1x30", "sglang:num_queue_reqs": "5x30"},
    }
    assert list(cases) == re.findall(r"alert: (\w+)", RULES.read_text())
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": firing,
                    "eval_time": "20m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}],
                }
            ],
        }
        for alert, series in cases.items()
    ]
    (tmp_path / "tests.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    run(TOOLS / "promtool", "check", "rules", RULES)
    run(TOOLS / "promtool", "test", "rules", tmp_path / "tests.json")


def test_prometheus_scrapes_a_deployment_and_a_killed_worker_fires_an_alert(tiny_model, tmp_path):
    prometheus = Endpoint(f"http://127.0.0.1:{free_port()}")

    def query(expression):
        with suppress(OSError):
            status, reply = prometheus.call("/api/v1/query?" + urlencode({"query": expression}))
            return [each["metric"] for each in reply["data"]["result"]] if status == 200 else []

    with up(tiny_model, "--slo=ttft=60s") as server:
        job = {"job_name": "baton", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        timing = {"scrape_interval": "2s", "evaluation_interval": "1s"}
        (tmp_path / "config").write_text(
            json.dumps({"global": timing, "rule_files": [str(RULES)], "scrape_configs": [job]})
        )
        flags = [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]
        flags.append(f"--web.listen-address={prometheus.url.removeprefix('http://')}")
        with subprocess.Popen([TOOLS / "prometheus", *flags]) as process:
            try:
                server.generate("Once", max_new_tokens=2)
                for name in set(re.findall(r"\b(?:smg_|baton:|sglang:)\w+", RULES.read_text())):
                    wait_until(lambda: query(name), 120)  # noqa: B023
                assert query("ALERTS") == []
                [worker] = server.workers("decode")
                os.kill(worker["pid"], signal.SIGKILL)
                [alert] = wait_until(lambda: query('ALERTS{alertstate="firing"}'), 120)
                assert (alert["alertname"], alert["worker"]) == ("BatonWorkerLost", worker["url"])
            finally:
                process.kill()
