"""What a runner's report, or a runner's own end, means for the runs of its pool."""

from msgspec import Struct

from nexus.runs.exchange import Error
from nexus.runs.jobs import Reason
from nexus.runs.outcomes import LIMIT_EXCEEDED, MAX_REPORTED_TEXT, Outcome
from nexus.runs.records import Run
from nexus.runs.stages import Stage

# A run fails when this many runners have died while they held it and no other.
MAX_RUNNER_DEATHS = 3
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.5, 10

SUCCEEDED = Outcome(Stage.COMPLETED, "The algorithm reported success.")
_NO_RESULT = "Its runner reported success without a result, which its template requires."
NO_RESULT = Outcome(Stage.FAILED, _NO_RESULT, _NO_RESULT, kind=Reason.NO_RESULT)
OUT_OF_TIME = Outcome(Stage.DEADLINE_EXCEEDED, "The deadline passed.", LIMIT_EXCEEDED, kind=Reason.DEADLINE)


class RetryRules(Struct, frozen=True):
    fatal_codes: list[int]
    transient_codes: list[int]

    def retries_after(self, error: Error, left: int) -> int | None:
        """Return how many retries the next attempt has, or None if there is to be no next attempt."""
        if error.kind in ("deadline", "import-error") or error.exit_code in self.fatal_codes:
            return None
        if error.exit_code in self.transient_codes:
            return left
        return left - 1 if left else None


def pause_after(attempt_number: int) -> float:
    return float(min(FIRST_PAUSE_SECONDS * 2 ** min(attempt_number - 1, 10), MAX_PAUSE_SECONDS))


def failed(error: Error) -> Outcome:
    if error.kind == "deadline":
        return OUT_OF_TIME
    kind = Reason(error.kind) if error.kind else None if error.exit_code is None else Reason.EXIT
    cause = error.cause[:MAX_REPORTED_TEXT] or "Its runner reported an error without a cause."
    details = error.details and error.details[-MAX_REPORTED_TEXT:]
    return Outcome(Stage.FAILED, "The algorithm failed.", cause, details or None, kind=kind)


def lost_with(runner: Run) -> Outcome:
    cause = f"Its runner died {MAX_RUNNER_DEATHS} times while it was executing this run."
    return Outcome(Stage.FAILED, cause, cause, _how_it_ended(runner), kind=Reason.RUNNER_LOST)


def pool_cannot_start(runner: Run) -> Outcome:
    """Return the outcome for the runs that wait in a pool whose runners all end as this one did."""
    kind = Reason(runner.failure_kind) if runner.failure_kind else None
    summary = "Its pool's runners cannot start."
    if runner.stage is Stage.SCHEDULING_FAILED:
        return Outcome(runner.stage, summary, runner.failure_cause, runner.failure_details, kind=kind)
    cause = runner.failure_cause or "The command exited without asking NEXUS_WORK_URL for runs."
    return Outcome(
        Stage.SCHEDULING_FAILED, summary, f"{summary} {cause}", _how_it_ended(runner), kind=Reason.RUNNER_LOST
    )


def runner_exits(why: str) -> Outcome:
    return Outcome(Stage.COMPLETED, f"The runner exits, because {why}.")


def runner_stopped(why: str) -> Outcome:
    cause = f"The runner was stopped, because {why}."
    return Outcome(Stage.CANCELLED, cause, cause)


def runner_is_silent(seconds: float, was_heard: bool) -> Outcome:
    cause = f"The runner has not called the server for {seconds:.0f} s."
    details = None if was_heard else "It never has. Its log may show that it cannot reach --public-url."
    return Outcome(Stage.FAILED, cause, cause, details, kind=Reason.RUNNER_LOST)


def _how_it_ended(runner: Run) -> str:
    lines = (f"See `nexus logs {runner.id}`.", runner.failure_cause, runner.failure_details)
    return "\n".join(filter(None, lines))
