"""One log line for each call of an admin route, admitted or not, under --control-plane-audit-enabled."""

import logging

from aiohttp import web as aiohttp_web

from baton.http.principals import Principal

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # the flag asks for these lines, whatever --log-level says


def log_admin_call(request: aiohttp_web.Request, own_id: str, principal: Principal | None, status: int) -> None:
    role = principal and ("admin" if principal.is_admin else "user")
    who = f"{principal.id!r} ({', '.join(filter(None, [principal.name, role]))})" if principal else "no known key"
    fields = {"request_id": own_id, "principal": principal and principal.id, "role": role, "peer": request.remote}
    fields |= {"method": request.method, "route": request.path[:1000]}
    logger.info(
        "audit: request %s %s %r from %s with %s: %d",
        *(own_id, request.method, fields["route"], request.remote, who, status),
        extra={"fields": {**fields, "status": status}},
    )
