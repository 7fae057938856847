"""`/openapi.json` is true, and nothing that it suggests breaks the server."""

import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest

from tests.features import FEATURES
from tests.servers import serve, up

pytestmark = pytest.mark.slow


def test_real_requests_and_replies_fit_the_document(server):
    document = server.ok("/openapi.json")

    def check(value, part):
        jsonschema_rs.validate(
            part["content"]["application/json"]["schema"] | {"components": document["components"]}, value
        )

    for path, body in FEATURES.values():
        operation = document["paths"][path]["post"]
        check(body, operation["requestBody"])
        check(server.ok(path, body), operation["responses"]["200"])


@pytest.mark.system
@pytest.mark.parametrize("launch", [serve, up])
def test_schemathesis_finds_no_server_error(tiny_model, tmp_path, launch):
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    options = f"--seed 0 --max-examples 25 --phases examples,fuzzing --checks {checks} --suppress-health-check all"
    options += " --generation-database none"  # ranking examples to keep would take a third of the time
    # A made-up bootstrap_host must not be dialled either, so the worker that is asked directly is a unified one.
    with launch(tiny_model, "--context-length", 64, "--log-level", "warning") as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            *options.split(),
        ]
        # What takes a worker out of service comes last. Made-up addresses and hub names are never given to look up.
        last = "pause_generation|drain|release_memory_occupation"
        never = "set_role|add_worker|workers|init_weights_update_group|update_weights_from_disk|load_lora_adapter"
        for selection in (
            ("--exclude-path-regex", f"/({last}|{never})$"),
            ("--include-path-regex", f"/({last})$"),
        ):
            done = subprocess.run([*command, *selection], cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout
