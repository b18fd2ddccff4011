"""Authenticates callers who bring a JWT from an OpenID Connect provider."""

import json
import math
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

import jwt
import structlog

from nexus.access.rights import Caller
from nexus.errors import Unauthenticated, Unavailable
from nexus.outgoing import CallFailed, HttpClient
from nexus.redaction import without_credentials
from nexus.settings import EVERYONE, Settings
from nexus.settings.values import claim_text, is_private_channel

log = structlog.get_logger()

FETCH_SECONDS = 3
KEYS_SECONDS = 300  # A key that was withdrawn can still work for this long.
REFETCH_SECONDS = 2  # Fetches are spaced out, because anyone can send a token that names an unknown key.
MAX_WAITING = 8
LEEWAY_SECONDS = 5
MAX_NAME = 255


class Provider:
    """Checks JWTs against a provider's keys.

    PyJWT's own client is not used, because it drops its keys during an outage and lets every request wait on
    the provider.
    """

    def __init__(self, settings: Settings, on_caller: Callable[[Caller], None] = lambda _: None) -> None:
        """`on_caller` is told the rights of each caller whose token or sign-in has been checked."""
        self._settings = settings
        self._on_caller = on_caller
        self._http = HttpClient(FETCH_SECONDS)
        self._lock = threading.Lock()
        self._waiting_threads = threading.Semaphore(MAX_WAITING)
        self._keys: list[jwt.PyJWK] = []
        self._discovery: dict[str, Any] = {}
        self._fetched_at = -math.inf
        self._outage: str | None = None

    def caller_of(self, token: str) -> Caller:
        return self.caller_named(*self.identify(self.claims_of(token, self._settings.oidc_audience)))

    def caller_named(self, name: str, groups: Collection[str]) -> Caller:
        roles = self._settings.oidc_roles
        caller = Caller(f"oidc:{name}", tuple(grant for group, grant in roles.items() if group in groups))
        self._on_caller(caller)
        return caller

    def claims_of(self, token: str, audience: str | None) -> dict[str, Any]:
        """Verify a JWT. Without an `audience`, it may be meant for anyone."""
        try:
            key = self._key(jwt.get_unverified_header(token).get("kid"))
            # Cognito's access tokens have no `aud`, and name their application in `client_id`.
            unchecked = jwt.decode(token, options={"verify_signature": False})
            is_for_client = "aud" not in unchecked and unchecked.get("client_id") == audience
            return jwt.decode(
                token,
                key,
                algorithms=[key.algorithm_name],  # The key's own algorithm counts, whatever the token says.
                issuer=self._settings.oidc_issuer,
                audience=None if is_for_client else audience,
                leeway=LEEWAY_SECONDS,
                options={"require": ["exp"], "verify_iat": False, "verify_aud": audience is not None},
            )
        except jwt.PyJWTError as error:
            raise Unauthenticated(f"The JWT is refused: {str(error)[:200].rstrip('.')}.") from None

    def identify(self, claims: dict[str, Any]) -> tuple[str, list[str]]:
        """Return the caller's name, and those of its groups that have a role."""
        settings = self._settings
        name = _claim(claims, settings.oidc_name_claim)
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
            raise Unauthenticated(f"The JWT has no usable name in its claim '{settings.oidc_name_claim}'.")
        for claim, allowed in settings.oidc_required_claims.items():
            value = _claim(claims, claim)
            if not any(
                claim_text(each) in allowed for each in (value if isinstance(value, list) else [value])
            ):
                raise Unauthenticated(f"The JWT is refused: its claim '{claim}' lacks the required value.")
        groups = [EVERYONE, *self._groups_in(claims)]
        return name, [group for group in settings.oidc_roles if group in groups]

    def discover(self) -> dict[str, Any]:
        """Return the provider's description of itself, which is fetched along with its keys."""
        self._refresh_if_older(
            KEYS_SECONDS if self._discovery else REFETCH_SECONDS, waits=not self._discovery
        )
        if not self._discovery:
            raise Unavailable(self._outage or "The identity provider has not answered yet.")
        return self._discovery

    def fetch_keys(self) -> list[jwt.PyJWK]:
        issuer = str(self._settings.oidc_issuer)
        try:
            discovery = self._fetch(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
            if discovery["issuer"] != issuer:
                raise ValueError(f"it calls itself {discovery['issuer']}")
            if not is_private_channel(discovery["jwks_uri"]):
                raise ValueError("its jwks_uri is not https")
            keys = jwt.PyJWKSet.from_dict(self._fetch(discovery["jwks_uri"]))
        except (CallFailed, jwt.PyJWTError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            problem = f"The keys of the identity provider {issuer} cannot be had ({cause})."
            raise Unavailable(without_credentials(problem)) from None
        self._discovery = discovery
        # A symmetric key that is published lets anyone sign.
        return [key for key in keys.keys if key.public_key_use in (None, "sig") and key.key_type != "oct"]

    def _fetch(self, url: str) -> Any:
        if (answer := self._http.call("GET", url)).status != 200:
            raise CallFailed(f"{url} answered {answer.status}")
        return json.loads(answer.body)

    def _groups_in(self, claims: dict[str, Any]) -> list[object]:
        name = self._settings.oidc_roles_claim
        value = _claim(claims, name)
        if isinstance(value, str) and name in ("scope", "scp"):
            return list(value.split())
        return value if isinstance(value, list) else [value]

    def _key(self, key_id: object) -> jwt.PyJWK:
        if self._find(key_id) is None:
            # These threads serve all other requests too, so only a few may wait for a provider that hangs.
            if not self._waiting_threads.acquire(blocking=False):
                raise Unavailable("The keys of the identity provider are being fetched.")
            try:
                self._refresh_if_older(REFETCH_SECONDS, waits=True)
            finally:
                self._waiting_threads.release()
        else:
            self._refresh_if_older(KEYS_SECONDS, waits=False)
        if key := self._find(key_id):
            return key
        if self._outage:
            raise Unavailable(self._outage)
        raise Unauthenticated("The JWT is refused: it is not signed with a key of the identity provider.")

    def _find(self, key_id: object) -> jwt.PyJWK | None:
        matching = [key for key in self._keys if key_id in (None, key.key_id)]
        return matching[0] if len(matching) == 1 else None

    def _refresh_if_older(self, seconds: float, *, waits: bool) -> None:
        if not self._lock.acquire(blocking=waits):
            return
        is_due = time.monotonic() > self._fetched_at + seconds
        try:
            if is_due:
                self._keys, self._outage = self.fetch_keys(), None
        except Unavailable as error:
            self._outage = str(error)
            log.warning("identity_provider_unavailable", reason=self._outage, keys_kept=len(self._keys))
        finally:
            self._fetched_at = time.monotonic() if is_due else self._fetched_at
            self._lock.release()


def _claim(claims: object, name: str) -> object:
    """Look up a claim.

    Dots lead into nested claims, and at any level a name may itself hold dots, as an address does.
    """
    if not isinstance(claims, dict):
        return None
    if name in claims:
        return claims[name]
    nested = (_claim(claims.get(name[:at]), name[at + 1 :]) for at, sign in enumerate(name) if sign == ".")
    return next((value for value in nested if value is not None), None)
