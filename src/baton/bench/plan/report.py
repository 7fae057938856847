"""A plan as people and programs read it."""

from dataclasses import asdict
from typing import Any

from rich import box
from rich.table import Table

from baton.bench.plan.planner import Plan
from baton.bench.plan.search import Estimates, WorkerMix, ranked
from baton.core.slo import Slo

_MOST_ROWS = 16


def verdict(estimates: Estimates) -> str:
    best, *others = ranked(estimates)
    found = estimates[best]
    if not found.within_slo:
        choice = "Split" if best.prefill else "Do not split"
        return f"{choice}, by throughput alone: no layout is estimated to serve any request within the SLO."
    rival = next((estimates[each] for each in others if bool(each.prefill) != bool(best.prefill)), None)
    figures = f"an estimated goodput of {found.goodput_requests_per_s:.3g} requests a second"
    if rival is None:
        return f"Do not split: that takes two workers. One has {figures}."
    against = f"{figures}, against {rival.goodput_requests_per_s:.3g}"
    if best.prefill:
        return f"Split: the best split has {against} for unified workers."
    return f"Do not split: unified workers have {against} for the best split."


def table(estimates: Estimates, slo: Slo) -> Table:
    """The best layouts, and always the best of each kind."""
    order = ranked(estimates)
    leaders = {bool(layout.prefill): layout for layout in reversed(order)}.values()
    shown = [layout for place, layout in enumerate(order) if place < _MOST_ROWS or layout in leaders]
    caption = f"{len(shown)} of the {len(order)} layouts that were simulated" if len(shown) < len(order) else None
    result = Table(title=f"Estimates, not measurements, under {slo}", caption=caption, box=box.SIMPLE_HEAD, padding=0)
    result.add_column("Workers")
    for heading in (
        *("Chunk", "Goodput\nreq/s", "Within\nSLO", "Output\ntok/s"),
        *("TTFT p50\nms", "TTFT p99\nms", "Gap p99\nms"),
    ):
        result.add_column(heading, justify="right")
    for layout in shown:
        found = estimates[layout]
        times_ms = found.first_token_ms.get("p50"), found.first_token_ms.get("p99"), found.token_gap_ms.get("p99")
        result.add_row(
            *(_name(layout), str(layout.chunk_tokens), f"{found.goodput_requests_per_s:,.2f}"),
            *(f"{found.within_slo_share:.0%}", f"{found.output_tokens_per_s:,.1f}"),
            *("-" if time_ms is None else f"{time_ms:,.0f}" for time_ms in times_ms),
        )
    return result


def as_json(plan: Plan, slo: Slo, command: str, self_tuning_command: str) -> dict[str, Any]:
    order = ranked(plan.estimates)
    return {
        "slo": str(slo),
        "should_split": bool(order[0].prefill),
        "verdict": verdict(plan.estimates),
        "command": command,
        "self_tuned": {"command": self_tuning_command, "estimate": asdict(plan.self_tuned[1])},
        "notes": plan.notes,
        "layouts": [{**layout._asdict(), "estimate": asdict(plan.estimates[layout])} for layout in order],
        "step_costs": [{"threads": count, **asdict(cost)} for count, cost in plan.costs.by_threads.items()],
    }


def _name(layout: WorkerMix) -> str:
    return ", ".join(f"{layout.roles.count(role)} {role}" for role in dict.fromkeys(layout.roles))
