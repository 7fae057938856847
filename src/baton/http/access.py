"""Authentication and authorization: API keys, roles, admin routes, and the checks against cross-site requests."""

import hmac
import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from baton.config import AccessConfig, ControlPlaneConfig
from baton.errors import RequestError
from baton.http.principals import Principal, Principals

# public: anyone, from any web page. open: anyone, but not another site's page. inference: an API key.
# own: an API key for its own requests, and the admin key for all. admin: the admin key.
# A principal counts as an API key or as the admin key, by its role.
Access = Literal["public", "open", "inference", "own", "admin"]

# A router that sends workers its own key identifies the client in this header, by a digest of its key or its id.
CALLER_HEADER = "Baton-Caller"
# A router states the client's rights here, since its workers may have no keys to check, and know no principals.
KEY_STATUS_HEADER = "Baton-Key-Status"

_LOCAL_NAMES = ("localhost", "host.docker.internal")


class Caller(NamedTuple):
    owner: str = ""  # scopes its sessions and request ids; without API keys, all callers share one
    tenant: bytes = b""  # the part of its cache namespace that comes from its key
    is_admin: bool = True

    @property
    def key_status(self) -> str:
        """The value of `KEY_STATUS_HEADER`; empty if there are no API keys to tell apart."""
        return self.owner and ("admin" if self.is_admin else "user") + " salted" * bool(self.tenant)

    def may_abort(self, other: "Caller") -> bool:
        return self.is_admin or self.owner == other.owner


class AccessControl:
    """Checks each request against a route's access level."""

    def __init__(
        self,
        config: AccessConfig,
        host: str,
        cache_salt_from_api_key: bool | None = None,
        control_plane: ControlPlaneConfig | None = None,
    ) -> None:
        self._config = config
        self._principals = Principals(control_plane) if control_plane and control_plane.has_principals else None
        self.is_audited = bool(control_plane and control_plane.control_plane_audit_enabled)
        self._is_loopback = ipaddress.ip_address(host).is_loopback
        self._salts_cache = config.salts_cache(cache_salt_from_api_key)
        self._admin_keys = [config.admin_api_key] if config.admin_api_key else []
        # Empty if there is no API key but the admin key, as on the workers of a deployment that has no keys.
        self._user_keys = [key for key in config.api_keys if key not in self._admin_keys]
        self._admin_owner = key_digest(f"Bearer {config.admin_api_key}").hex() if self._admin_keys else None

    @property
    def allowed_origins(self) -> tuple[str, ...]:
        return self._config.allowed_origins

    def authorization(self, headers: Mapping[str, str]) -> str:
        """The request's key, as a bearer token. Anthropic's clients send it in `x-api-key`, or send both headers."""
        bearer, api_key = headers.get("Authorization", ""), headers.get("x-api-key")
        is_known = _matches(bearer, self._config.api_keys + self._admin_keys)
        return f"Bearer {api_key}" if api_key and not (bearer and (is_known or not self._has_keys)) else bearer

    async def find_principal(self, access: Access, headers: Mapping[str, str]) -> Principal | None:
        """Who sent a control-plane key or a JWT, in either header. Raises for a bad JWT, unless the route is open."""
        if not self._principals or _matches(self.authorization(headers), self._config.api_keys + self._admin_keys):
            return None
        try:
            for authorization in (headers.get("Authorization", ""), f"Bearer {headers.get('x-api-key', '')}"):
                if principal := await self._principals.find(_bearer_token(authorization)):
                    return principal
        except RequestError:
            if access not in ("public", "open"):
                raise
        return None

    def check_role(self, access: Access, principal: Principal) -> Caller:
        if access == "admin" and not principal.is_admin:
            raise RequestError("this is an admin route, and the key or token has the role user", status=403)
        return Caller(principal.owner, bytes.fromhex(principal.owner), principal.is_admin)

    def worker_headers(self, principal: Principal) -> dict[str, str]:
        """Workers cannot check a principal's secret, so the router names the principal under its own key."""
        key = self._config.admin_api_key
        return {CALLER_HEADER: principal.owner} | ({"Authorization": f"Bearer {key}"} if key else {})

    def key_holder(self, authorization: str) -> Principal | None:
        """The holder of one of the server's own keys, as the audit log names it."""
        if _matches(authorization, self._admin_keys):
            return Principal("--admin-api-key", is_admin=True)
        return Principal("--api-key", is_admin=False) if _matches(authorization, self._user_keys) else None

    def check_key(self, access: Access, authorization: str, on_behalf_of: str = "", key_status: str = "") -> Caller:
        caller = self._identify(authorization, on_behalf_of)
        if key_status and (on_behalf_of or not self._config.api_keys):
            caller = self._apply_key_status(caller, authorization, on_behalf_of, key_status.split())
        if access == "admin" or (access == "own" and not self._config.api_keys):
            self._require_admin(authorization)
        elif access in ("inference", "own") and self._config.api_keys:
            _require(authorization, self._config.api_keys + self._admin_keys, "--api-key")
        return caller

    def check_site(
        self, access: Access, headers: Mapping[str, str], *, is_unsafe_get: bool, has_key: bool = False
    ) -> None:
        """Refuse cross-site requests from browsers (CSRF and DNS rebinding)."""
        if access == "public":
            return
        host, origin, site = headers.get("Host", "").lower(), headers.get("Origin"), headers.get("Sec-Fetch-Site")
        has_key |= _matches(self.authorization(headers), self._config.api_keys + self._admin_keys)
        # Under DNS rebinding the page and this server have one origin, and only the name gives it away.
        if self._is_loopback and not self._config.api_keys and not has_key and not self._is_own_host(host):
            message = f"the Host {host[:200]!r} is not a name of this machine; to admit it, pass it in --allowed-hosts"
            raise RequestError(message, status=403)
        if origin is None:
            is_foreign = site not in (None, "none", "same-origin")
            # Browsers send Sec-Fetch-Site only to trustworthy origins, and an image's GET has no Origin.
            is_foreign |= site is None and is_unsafe_get and _is_browser(headers)
        else:
            is_own = site == "same-origin" if site else origin.lower().partition("://")[2] == host
            is_foreign = not is_own and origin.lower() not in self._config.allowed_origins
        if is_foreign and "*" not in self._config.allowed_origins:
            page = f"a page at {origin[:200]!r}" if origin else "another site's page"
            raise RequestError(f"the request is from {page}; to admit it, pass it in --allowed-origins", status=403)

    def _identify(self, authorization: str, on_behalf_of: str) -> Caller:
        is_admin = self._is_admin(authorization)
        owner = key_digest(authorization).hex() if self._user_keys else ""
        if on_behalf_of and is_admin and self._user_keys:
            owner, is_admin = on_behalf_of, on_behalf_of == self._admin_owner
        # A lone API key has no salt, so its stored pages outlive a change of key. The admin key then has one.
        is_salted = self._salts_cache or (self._salts_cache is None and owner == self._admin_owner)
        return Caller(owner, key_digest(authorization, on_behalf_of) if is_salted else b"", is_admin)

    def _apply_key_status(self, caller: Caller, authorization: str, on_behalf_of: str, key_status: list[str]) -> Caller:
        """The header needs no signature: it only removes rights, or selects what belongs to the key sent with it."""
        digest = key_digest(authorization, on_behalf_of)
        if self._is_admin(authorization):  # others may not abort here, or open sessions under arbitrary owners
            caller = caller._replace(owner=on_behalf_of or digest.hex(), is_admin="admin" in key_status)
        return caller._replace(tenant=digest) if self._salts_cache is None and "salted" in key_status else caller

    def _is_admin(self, authorization: str) -> bool:
        return _matches(authorization, self._admin_keys) or (self._is_loopback and not self._has_keys)

    @property
    def _has_keys(self) -> bool:
        return bool(self._config.api_keys or self._admin_keys or self._principals)

    def _require_admin(self, authorization: str) -> None:
        if self._principals:
            _require(authorization, self._admin_keys, "admin key, or a key or token with the role admin,")
        elif self._admin_keys:
            _require(authorization, self._admin_keys, "--admin-api-key")
        elif self._has_keys or not self._is_loopback:
            where = "on a server with --api-key" if self._has_keys else "off loopback"
            raise RequestError(f"this is an admin route, so {where} it needs --admin-api-key", status=403)

    def _is_own_host(self, host: str) -> bool:
        """Whether the Host header is an IP address or a trusted name, which DNS rebinding cannot produce."""
        name = ""
        with suppress(ValueError):
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            return bool(ipaddress.ip_address(name))
        allowed = (*_LOCAL_NAMES, *self._config.allowed_hosts)
        return not host or name in allowed or "*" in allowed or name.endswith(".localhost")


def key_digest(authorization: str, on_behalf_of: str = "") -> bytes:
    """This is part of stored KV pages' keys, so it must never change. It always includes the caller's own key."""
    return sha256(sha256(_bearer_token(authorization)).digest() + on_behalf_of.encode(errors="replace")).digest()


def _is_browser(headers: Mapping[str, str]) -> bool:
    return headers.get("User-Agent", "").startswith("Mozilla/") and "Accept-Language" in headers


def _bearer_token(authorization: str) -> bytes:
    scheme, _, token = authorization.partition(" ")
    return token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def _matches(authorization: str, keys: list[str]) -> bool:
    given = _bearer_token(authorization)
    return any(hmac.compare_digest(given, key.encode()) for key in keys)


def _require(authorization: str, keys: list[str], flag: str) -> None:
    if not _matches(authorization, keys):
        raise RequestError(
            f"send the server's {flag} as the header `Authorization: Bearer KEY` or `x-api-key: KEY`", status=401
        )
