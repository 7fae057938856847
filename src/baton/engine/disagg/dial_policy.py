"""Which addresses a worker may dial. Requests name the prefill host, so this guards against request forgery (SSRF)."""

import ipaddress
import re

from baton.errors import RequestError, SetupError
from baton.runtime import net

_FLAG = "--disaggregation-allowed-hosts"


class DialPolicy:
    def __init__(self, own_host: str, allowed_hosts: str | None, has_key: bool) -> None:
        self._listens_on_loopback = net.is_loopback(own_host)
        self._has_key = has_key
        self._names: set[str] = set()
        self._ranges: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for entry in filter(None, map(str.strip, (allowed_hosts or "").split(","))):
            try:
                self._ranges.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                if not re.fullmatch(r"[\w.-]+", entry):
                    raise SetupError(
                        f"{_FLAG} has {entry!r}; give names, addresses or ranges like 10.0.0.0/8"
                    ) from None
                self._names.add(entry.lower())

    async def addresses_of(self, host: str, *, is_vouched_for: bool) -> list[str]:
        """The host's allowed addresses. Dial these and not the name, which may resolve differently next time."""
        is_named = is_vouched_for or host.lower() in self._names
        allowed = [ip for ip in await net.resolve(host) if is_named or self._allows(ip)]
        if not allowed:
            raise RequestError(f"this worker may not dial the prefill host {host!r}; add it to {_FLAG}", status=403)
        if not (safe := [ip for ip in allowed if self._has_key or net.is_loopback(ip)]):
            raise RequestError(f"the prefill host {host!r} is off loopback, which takes a --cluster-key", status=403)
        return safe

    def _allows(self, ip: str) -> bool:
        if self._listens_on_loopback and net.is_loopback(ip):
            return True
        return any(ipaddress.ip_address(ip) in allowed for allowed in self._ranges)
