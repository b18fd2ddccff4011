"""Checks and parses the settings whose values have a syntax of their own. A fault is a `ValueError`."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
import yaml

from nexus.access.destinations import EMAIL_ADDRESS, Destination
from nexus.access.rights import Grant, Role
from nexus.access.webhooks import parse_address
from nexus.loopback import is_loopback
from nexus.templates.documents import load

_ClaimValue = Annotated[str, msgspec.Meta(min_length=1)] | int | bool
_ClaimValues = _ClaimValue | Annotated[list[_ClaimValue], msgspec.Meta(min_length=1)]


def http_url(url: str | None) -> str | None:
    if url is not None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.port == 0:
            raise ValueError("must look like http://HOST:PORT")
    return url


def redis_url(url: str | None) -> str | None:
    if url is not None and not re.fullmatch(
        r"rediss?://([^/?#\[\]]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/\d*)?(\?[^@]*)?", url
    ):
        raise ValueError(
            "must look like redis://[:PASSWORD@]HOST[:PORT][/DB], or the same with rediss://. "
            "In a password, write any of / ? # [ ] with a percent sign, as in %2F"
        )
    # Celery's manual writes CERT_REQUIRED, which the Redis client knows only as `required`.
    return url and re.sub(r"(?<=[?&]ssl_cert_reqs=)CERT_(\w+)", lambda found: found[1].lower(), url)


def object_store_url(url: str | None) -> str | None:
    if url is not None and re.match(r"\w+://[^/]*[:@]", url):
        raise ValueError(
            "must look like s3://BUCKET/PREFIX. The key goes in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    return url


def required_claims(given: object) -> dict[str, tuple[str, ...]]:
    try:
        mapping = msgspec.convert(load(given) if isinstance(given, str) else given, dict[str, _ClaimValues])
    except (yaml.YAMLError, msgspec.ValidationError):
        raise ValueError("must look like {hd: example.com} or {tid: [first, second]}") from None
    return {
        claim: tuple(map(claim_text, values if isinstance(values, list) else [values]))
        for claim, values in mapping.items()
    }


def issuer(url: str | None) -> str | None:
    if url is not None and not is_private_channel(url):
        raise ValueError("must look like https://HOST/PATH, exactly as in the tokens' `iss`")
    return url


def webhook_prefixes(given: object) -> tuple[str, ...]:
    listed = given if isinstance(given, list | tuple) else str(given).replace(",", " ").split()
    for prefix in map(str, listed):
        parse_address(prefix)
        if "?" in prefix:
            raise ValueError("a prefix cannot have a query")
    return tuple(listed)


def destinations(given: object) -> dict[str, Destination]:
    """Parse the destinations. No error repeats an address, since a Slack webhook's is a secret."""
    example = "must look like {ops: {slack: https://…}, team: {email: team@example.com}}"
    try:
        return msgspec.convert(load(given) if isinstance(given, str) else given, dict[str, Destination])
    except yaml.YAMLError:
        raise ValueError(example) from None
    except msgspec.ValidationError as error:
        cause = re.sub(r"unknown field `[^`]*[:/][^`]*`", "an address as a key", str(error))
        raise ValueError(f"{example} ({cause.partition(' - at ')[0]})") from None


def smtp_url(url: str | None) -> str | None:
    host = r"([\w.-]+|\[[\w:]+\])(:\d{1,5})?/?"
    if url is not None and not re.fullmatch(
        rf"smtps?://([^/?#@\[\]:]+:[^/?#@\[\]]+@)?{host}|smtp://{host}\?starttls=false", url
    ):
        raise ValueError(
            "must look like smtp://[USER:PASSWORD@]HOST[:PORT], or the same with smtps://. "
            "In a user or a password, write any of @ / ? # [ ] with a percent sign, as in %40. "
            "Only an address without a password may end in ?starttls=false"
        )
    return url


def email_address(address: str | None) -> str | None:
    if address is not None and not EMAIL_ADDRESS.fullmatch(address):
        raise ValueError("must be one address, such as nexus@example.com")
    return address


def grants(given: object) -> dict[str, Grant]:
    try:
        mapping = msgspec.convert(load(given) if isinstance(given, str) else given, dict[str, Any])
        return {
            group: msgspec.convert({"role": grant} if isinstance(grant, str) else grant, Grant)
            for group, grant in mapping.items()
        }
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise ValueError(
            "must look like {admins: operator, team: {role: submitter, algorithms: [a], queues: [q]}}, "
            f"with the roles {', '.join(Role)} ({' '.join(str(error).split())})"
        ) from None


def claim_text(value: object) -> str:
    """Return a claim as text, since providers differ in whether they send `true` and numbers as text.

    An absent claim is empty.
    """
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | int) else ""


def is_private_channel(url: str) -> bool:
    """Return whether nobody on the network can read calls to the URL: it has TLS, or is loopback."""
    parts = urlsplit(url)
    return parts.hostname is not None and (
        parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname))
    )
