"""Show the workers of a deployment: roles, queues, pages and transport.

Exits with 0 if all serve, 1 if no request is taken, and 3 if some worker is out or paused.
"""

import argparse
import json
import sys
from typing import Any

from baton.cli.flags import add_client_flags, read_client_tls
from baton.core.worker import sum_stats
from baton.errors import RequestError, SetupError
from baton.http.client import Client

EXAMPLE = "baton status --url http://127.0.0.1:8000"
_DEGRADED = 3  # 2 is for a wrong flag
_COLUMNS = ("WORKER", "ROLE", "PID", "RUNNING", "WAITING", "HANDOFFS", "PAGES USED/CACHED/ALL", "TRANSPORT", "STATE")
_TIER_COLUMNS = ("WORKER", "TIER", "PAGES HIT", "MB READ", "MB WRITTEN", "MB HELD", "FAULTS")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="a router or worker (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_client_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    client = Client(arguments.url, arguments.api_key, read_client_tls(arguments))
    try:
        workers = _workers(client)
    except RequestError as error:
        raise client.explain(error) from None
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"{client.url} is not Baton; pass the --url of a router or a worker") from None
    rows = [_COLUMNS, *map(_row, workers)]
    tier_rows = [_tier_row(worker["url"], *tier) for worker in workers for tier in worker["tiers"].items()]
    tables = _table(rows) + (f"\n\n{_table([_TIER_COLUMNS, *tier_rows])}" if tier_rows else "")
    print(json.dumps({"workers": workers}, indent=2) if arguments.json else tables, flush=True)
    try:
        client.check("/health")
    except RequestError as error:
        raise SetupError("".join(filter(str.isprintable, error.message))) from None
    if any(worker["problem"] or worker["state"]["is_paused"] for worker in workers):
        sys.exit(_DEGRADED)


def _table(rows: list[tuple[object, ...]]) -> str:
    cells = [["".join(filter(str.isprintable, str(cell))) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _tier_row(url: str, name: str, stats: dict[str, int]) -> tuple[object, ...]:
    sizes = (f"{stats[field] / 1e6:.1f}" for field in ("read_bytes", "written_bytes", "used_bytes"))
    return url, name, stats["hit_pages"], *sizes, stats["faults"]


def _workers(client: Client) -> list[dict[str, Any]]:
    try:
        return list(client.get("/workers")["workers"])
    except RequestError as error:
        if error.status != 404:
            raise
    info = client.get("/server_info")
    problem = "it is draining" if info["is_draining"] else None
    if released := info.get("released_memory"):
        problem = f"it has released its {' and '.join(released)}"
    described = {
        "url": client.url,
        "healthy": not problem,
        "problem": problem,
        "state": sum_stats(info["internal_states"]),
    }
    return [described | {name: info[name] for name in ("role", "pid", "transports", "tiers")}]


def _row(worker: dict[str, Any]) -> tuple[object, ...]:
    counts: tuple[object, ...] = ("-",) * 4
    if state := worker["state"]:
        pages = f"{state['used_pages']}/{state['cached_pages']}/{state['total_pages']}"
        if state["total_tail_pages"]:
            pages += f" (state {state['used_tail_pages']}/{state['total_tail_pages']})"
        handoffs = state["sending_handoffs"] + state["receiving_handoffs"]
        counts = (state["running_requests"], state["waiting_requests"], handoffs, pages)
    summary = worker["problem"] or ("paused" if state and state["is_paused"] else "serving")
    return (
        worker["url"],
        worker["role"],
        worker["pid"] or "-",
        *counts,
        ",".join(worker["transports"]) or "-",
        summary,
    )
