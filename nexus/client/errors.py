from collections.abc import Mapping

from nexus.client.models import RunInfo
from nexus.errors import NexusError


class Refused(NexusError):
    """The request cannot be sent or the server turned it down, and repeating it will not help."""

    def __init__(self, message: str, status: int = 400, errors: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.errors = dict(errors or {})  # For a request with many runs, this has each run's fault by index.


class RunFailed(NexusError):
    """The run ended in a stage other than COMPLETED."""

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self.info = info

    def __str__(self) -> str:
        cause, details = (self.info.error.cause, self.info.error.details) if self.info.error else ("", None)
        # The cause of a failed exit is the last line of the output, and the details end with that line too.
        words = (details,) if (details or "").rstrip().endswith(f"\n{cause}") else (cause, details)
        return f"Run {self.info.id} ended {self.info.stage}: " + "\n".join(filter(None, words))
