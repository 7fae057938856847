"""The callers that only a router knows: holders of --control-plane-api-keys, and of tokens from --jwt-issuer."""

from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

from baton.config import ControlPlaneConfig
from baton.errors import RequestError

if TYPE_CHECKING:
    from baton.http.issuer import Issuer

_OTHER_ROLE_CLAIMS = ("role", "groups", "group")  # SGLang reads these from a token that has no `roles`
_SUBJECT_CLAIMS = ("sub", "email", "preferred_username")


class Principal(NamedTuple):
    id: str  # such as key:ci or jwt:SUBJECT
    is_admin: bool
    name: str = ""

    @property
    def owner(self) -> str:
        """It outlives a renewed token or a changed key."""
        return sha256(b"principal " + self.id.encode(errors="backslashreplace")).hexdigest()


class Principals:
    def __init__(self, config: ControlPlaneConfig) -> None:
        self._config = config
        # Looking up a digest takes a time that says nothing about the key.
        self._by_digest = {
            sha256(key.secret.encode()).digest(): Principal(f"key:{key.id}", key.role == "admin", key.name)
            for key in config.keys
        }
        self._roles = config.roles_by_claim
        self._issuer: Issuer | None = None
        if config.jwt_issuer and config.jwt_audience:
            from baton.http import issuer

            self._issuer = issuer.Issuer(config.jwt_issuer, config.jwt_audience, config.jwt_jwks_uri)

    async def find(self, token: bytes) -> Principal | None:
        """None for what is neither one of the keys nor a JWT. Raises for a JWT that is not valid."""
        if principal := self._by_digest.get(sha256(token).digest()):
            return principal
        if not (self._issuer and token.startswith(b"ey") and token.count(b".") == 2):
            return None
        claims = await self._issuer.verify(token)
        subject = next((claims[name] for name in _SUBJECT_CLAIMS if claims.get(name)), None)
        if not isinstance(subject, str):
            raise RequestError("the token is refused: it has no `sub` claim", status=401)
        return Principal(f"jwt:{subject}", any(self._roles.get(role) == "admin" for role in self._claimed(claims)))

    def _claimed(self, claims: dict[str, Any]) -> list[str]:
        named = self._config.jwt_role_claim
        names = [named] if named else ["roles"] if "roles" in claims else _OTHER_ROLE_CLAIMS
        values = [value if isinstance(value := claims.get(name), list) else [value] for name in names]
        return [role for roles in values for role in roles if isinstance(role, str)]
