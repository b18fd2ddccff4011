"""Holds the policy in force, which is that of the last good version of the `--placement` file."""

import time
from pathlib import Path

import structlog

from nexus.errors import SetupError
from nexus.placement.defaults import DEFAULT_POLICY
from nexus.placement.plugins import Policy
from nexus.plugins.loading import BadPolicy, load_policy
from nexus.templates.documents import fault_of, load
from nexus.templates.fields import Fault

log = structlog.get_logger()

MAX_FILE_BYTES = 1 << 20


class PolicyFile:
    FLAG = "--placement"
    RETRY_SECONDS = 0

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.policy = DEFAULT_POLICY
        self.faults: tuple[Fault, ...] = ()
        self._content: bytes | None = None
        self._retry_at = 0.0
        self._read()

    @property
    def problems(self) -> list[str]:
        return [": ".join(filter(None, (str(self.path), *fault))) for fault in self.faults]

    def require_good(self) -> None:
        """Raise if the file has faults. At start-up there is no last good version to fall back on."""
        if self.faults:
            raise SetupError("\n".join(f"{self.FLAG} {problem}" for problem in self.problems))

    def refresh(self) -> None:
        policy, faults = self.policy, self.faults
        self._read()
        if self.policy is not policy:
            log.info("placement_loaded", source=str(self.path))
        for field, reason in self.faults if self.faults != faults else ():
            log.warning("placement_broken", source=str(self.path), field=field, reason=reason)

    def _read(self) -> None:
        if self.path is None:
            return
        previous, self._content = self._content, None
        try:
            with self.path.open("rb") as file:
                self._content = file.read(MAX_FILE_BYTES + 1)
            if len(self._content) > MAX_FILE_BYTES:
                raise BadPolicy(("", f"is larger than {MAX_FILE_BYTES >> 20} MiB"))
            # A faulty file is tried again, because a missing module may have been installed since.
            if self._content != previous or (self.faults and time.monotonic() >= self._retry_at):
                self._retry_at = time.monotonic() + self.RETRY_SECONDS
                self.policy, self.faults = self._load(self._content), ()
        except BadPolicy as bad:
            self.faults = bad.faults
        except Exception as error:
            self.faults = (fault_of(error),)

    def _load(self, content: bytes) -> Policy:
        document = load(content)
        if document is not None:
            return load_policy(document)
        if self.policy is DEFAULT_POLICY:
            return DEFAULT_POLICY
        raise BadPolicy(("", "is empty, as it is while being saved. For the defaults, write {}"))
