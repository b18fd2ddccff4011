"""Signed links and attempt tokens. None is ever stored: each is derived from a key when it is needed."""

import base64
import hashlib
import hmac
import re
import secrets
import struct
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlencode

from nexus.disk import sync_folder, sync_to_disk
from nexus.errors import Forbidden, SetupError
from nexus.runs.records import AttemptId
from nexus.templates.jobs.gangs import RANK_MARK
from nexus.templates.jobs.render import Access

TOKEN_PREFIX = "nxa."
MIN_KEY_LENGTH = 32

_TOKEN = re.compile(rf"{re.escape(TOKEN_PREFIX)}(\w+)\.([\w-]+)\.([0-9]{{1,9}})\.([\w-]+)", re.ASCII)
_RANK = re.compile(rf"{RANK_MARK}([0-9]{{1,9}})\Z")
_BAD_LINK = "The link's signature is missing or wrong."


class SigningKeys:
    """The keys that sign links and tokens.

    The first signs and all verify, so a key is rotated by putting a new one first.
    """

    def __init__(self, secret_texts: Sequence[str]) -> None:
        keys = [hashlib.blake2b(text.encode()).digest() for text in secret_texts]
        self._keys = {hashlib.blake2b(key, digest_size=4).hexdigest(): key for key in keys}
        self.ids = tuple(self._keys)
        self.current_id = self.ids[0]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read one key per line. The file is created if it is missing."""
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_urlsafe(48), file=draft, flush=True)
                sync_to_disk(draft.fileno())
                path.hardlink_to(draft.name)
            sync_folder(path.parent)
        texts = path.read_text().split()
        if not texts or min(map(len, texts)) < MIN_KEY_LENGTH:
            raise SetupError(
                f"{path} must hold one key per line, each of {MIN_KEY_LENGTH} characters or more."
            )
        return cls(texts)

    def sign(self, message: bytes) -> str:
        return _digest(self._keys[self.current_id], message)

    def derive(self, purpose: str) -> list[bytes]:
        """Derive a secret from each key, the current one first.

        The hash's `person` keeps these secrets apart from any signature.
        """
        return [
            hashlib.blake2b(purpose.encode(), key=key, person=b"derived", digest_size=32).digest()
            for key in self._keys.values()
        ]

    def verifies(self, key_id: str, message: bytes, signature: str) -> bool:
        key = self._keys.get(key_id)
        return key is not None and hmac.compare_digest(_digest(key, message).encode(), signature.encode())


def payload_path(algorithm: str, run_id: str) -> str:
    return f"/data/v1/payloads/{algorithm}/requests/{run_id}"


def result_path(algorithm: str, run_id: str) -> str:
    return f"/data/v1/results/{algorithm}/requests/{run_id}"


def file_path(run_id: str, sha256: str) -> str:
    return f"/data/v1/files/{run_id}/{sha256}"


def rank_in(token: str) -> int | None:
    """Return which member of a gang is calling. The members share one token, and so trust each other."""
    return int(match[1]) if (match := _RANK.search(token)) else None


class Credentials:
    def __init__(self, keys: SigningKeys, public_url: Callable[[], str]) -> None:
        self._keys = keys
        self._public_url = public_url

    @property
    def public_url(self) -> str:
        return self._public_url().rstrip("/")

    def link(self, path: str, now: float, valid_for: float, checksum: str = "") -> str:
        """Return a signed link for a reader, in the v1 protocol's format. Its `tid` names the key."""
        key_id, start, end = self._keys.current_id, int(now), int(now + valid_for) + 1
        signature = self._keys.sign(_link_message(path, key_id, checksum, start, end))
        query = {"chk": checksum, "from": start, "sig": signature, "tid": key_id, "to": end}
        return f"{self.public_url}{path}?{urlencode(query)}"

    def check_link(self, path: str, query: Mapping[str, str], now: float) -> None:
        try:
            key_id, end = query["tid"], int(query["to"])
            message = _link_message(path, key_id, query.get("chk", ""), int(query["from"]), end)
        except (KeyError, ValueError, struct.error):
            raise Forbidden(_BAD_LINK) from None
        if not self._keys.verifies(key_id, message, query.get("sig", "")):
            raise Forbidden(_BAD_LINK)
        if now > end:
            raise Forbidden("The link has expired. Read the run again for a fresh one.")

    def access_for(self, algorithm: str, attempt: AttemptId, has_dependencies: bool = False) -> Access:
        """Return an attempt's addresses and token.

        They have no expiry time, and the server honours them for as long as the attempt is live.
        """
        key_id = self._keys.current_id
        token = self.token_for(attempt)
        # The payload's address shows in command lines, so it has a proof of its own that cannot write.
        proof = self._keys.sign(_attempt_message("payload", attempt))
        query = f"attempt={attempt.number}&tid={key_id}&sig={proof}"
        url = self.public_url
        return Access(
            server_url=url,
            payload_url=f"{url}{payload_path(algorithm, attempt.run_id)}?{query}",
            result_url=f"{url}/attempts/{token}/result",
            receiver_url=f"{url}/attempts/{token}",
            token=token,
            after_url=f"{url}/attempts/{token}/after" if has_dependencies else None,
        )

    def token_for(self, attempt: AttemptId) -> str:
        signature = self._keys.sign(_attempt_message("token", attempt))
        return f"{TOKEN_PREFIX}{self._keys.current_id}.{attempt.run_id}.{attempt.number}.{signature}"

    def access_for_display(self, algorithm: str, run_id: str) -> Access:
        return Access(
            server_url=self.public_url, payload_url=self.public_url + payload_path(algorithm, run_id)
        )

    def session_keys(self) -> list[bytes]:
        """Return the keys that verify the tokens of people who have signed in. The first also signs."""
        return self._keys.derive("session")

    def webhook_secret(self, prefix: str) -> str:
        """Return a prefix's secret.

        Each prefix has its own, so that one receiver cannot forge a call to another.
        """
        return "whsec_" + base64.b64encode(self._keys.derive(f"webhook {prefix}")[0]).decode()

    def webhook_headers(self, prefix: str, message_id: str, now: float, body: bytes) -> dict[str, str]:
        """Return the headers of Standard Webhooks.

        Every key signs, so that receivers can follow a rotation.
        """
        signed = f"{message_id}.{int(now)}.".encode() + body
        signatures = (
            hmac.digest(secret, signed, "sha256") for secret in self._keys.derive(f"webhook {prefix}")
        )
        return {
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now)),
            "webhook-signature": " ".join(f"v1,{base64.b64encode(each).decode()}" for each in signatures),
        }

    def attempt_of_token(self, token: str) -> AttemptId:
        if match := _TOKEN.fullmatch(_RANK.sub("", token)):
            attempt = AttemptId(match[2], int(match[3]))
            if self._keys.verifies(match[1], _attempt_message("token", attempt), match[4]):
                return attempt
        raise Forbidden("The attempt's token is not valid.")

    def attempt_of_payload_link(self, run_id: str, query: Mapping[str, str]) -> AttemptId:
        if re.fullmatch("[0-9]{1,9}", query["attempt"]):
            attempt = AttemptId(run_id, int(query["attempt"]))
            if self._keys.verifies(
                query.get("tid", ""), _attempt_message("payload", attempt), query.get("sig", "")
            ):
                return attempt
        raise Forbidden(_BAD_LINK)


def _digest(key: bytes, message: bytes) -> str:
    digest = hashlib.blake2b(message, key=key, digest_size=32).digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()


def _link_message(path: str, key_id: str, checksum: str, start: int, end: int) -> bytes:
    return f"{path}{key_id}{checksum}".encode() + struct.pack("<qq", start, end)


def _attempt_message(purpose: str, attempt: AttemptId) -> bytes:
    # A link's message starts with a slash, so neither kind of message can pass for the other.
    return f"{purpose} {attempt.run_id} {attempt.number}".encode()
