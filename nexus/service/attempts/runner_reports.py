"""Stores what a runner says of the runs that it holds: their output, and how they ended."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from nexus.admission.pools import Pool
from nexus.runs import outcomes, pooled_outcomes
from nexus.runs.exchange import Error, LogText, RunReport
from nexus.runs.outcomes import Outcome
from nexus.runs.records import AttemptId, RetryBudget
from nexus.runs.text import logs as log_rules
from nexus.runs.text.logs import LogLimit
from nexus.service.attempts.growth import more_memory
from nexus.store.database import Transaction
from nexus.store.queries.outputs import logs
from nexus.store.queries.pools import LeasedAttempt
from nexus.store.transitions.attempts import lease
from nexus.store.transitions.attempts.requeue import Requeue, put_back
from nexus.templates.configuration import Configuration

# New output is added to a last piece of less than this, or a slow writer would make a row for each line.
SMALL_PIECE_BYTES = 16 << 10
MAX_QUOTED = 300


def store_output(
    tx: Transaction, texts: Sequence[LogText], leases: Mapping[str, LeasedAttempt], limit: LogLimit
) -> None:
    """A bookmark counts the characters that are stored, so text that is sent again is stored once."""
    by_attempt: dict[AttemptId, list[LogText]] = defaultdict(list)
    for text in texts:
        if (held := leases.get(text.id)) and held.number == text.attempt:
            by_attempt[held.attempt].append(text)
    last_pieces, additions = logs.last_pieces(tx, [attempt.run_id for attempt in by_attempt]), []
    for attempt, of_attempt in by_attempt.items():
        last, bookmark = last_pieces.get(attempt, (None, None))
        seen, news = int(bookmark or 0), []
        for each in of_attempt:
            news.append(each.text[max(0, seen - each.offset) :])
            seen = max(seen, each.offset + len(each.text))
        if output := log_rules.storable("".join(news).encode()):
            additions.append(logs.Addition(attempt, _pieces(last, output, limit), str(seen), is_last=False))
    logs.add(tx, additions, limit)


def store_reports(
    tx: Transaction,
    reports: Sequence[tuple[LeasedAttempt, RunReport]],
    runner_id: str,
    pool: Pool,
    configuration: Configuration,
) -> None:
    ends: dict[str, Outcome] = {}
    results, retries, ended = {}, [], []
    without_result = (
        pooled_outcomes.NO_RESULT if configuration.spec.requires_result else pooled_outcomes.SUCCEEDED
    )
    for held, report in reports:
        began_at = held.started_at or held.leased_at
        if report.seconds is not None:
            began_at = max(held.leased_at, min(tx.now - report.seconds, held.started_at or math.inf))
        version = msgspec.json.encode(report.code).decode() if report.code else None
        ended.append(lease.Ended(held, began_at, report.cpu_seconds, report.peak_memory_bytes, version))
        if held.finished_at is not None:
            continue
        if report.error:
            if plan := _plan_retry(tx, held, report.error, tx.now - began_at, pool, configuration):
                retries.append(plan)
            else:
                ends[held.run_id] = pooled_outcomes.failed(report.error)
        elif report.result is None:
            ends[held.run_id] = without_result
        else:
            ends[held.run_id] = outcomes.RESULT_STORED
            results[held.run_id] = report.content_type, report.result.encode()
    lease.close(tx, ended)
    # The retries go first, since a failure in this batch may cancel one of them as its child.
    if retries:
        put_back(tx, retries)
    lease.conclude(tx, runner_id, ends, results)


def _plan_retry(
    tx: Transaction, held: LeasedAttempt, error: Error, spent: float, pool: Pool, configuration: Configuration
) -> Requeue | None:
    """A Job is retried six times by default. A run on a runner is retried only if its template says so."""
    limits, codes = configuration.spec.runtime_environment, configuration.spec.error_handling_behaviour
    retries: int | None = (limits.maximum_retries or 0) if held.retries_left is None else held.retries_left
    seconds = held.seconds_left or limits.deadline_seconds
    # Each attempt takes at least a second off the deadline, so that transient failures come to an end.
    if seconds is not None and (seconds := seconds - math.ceil(spent or 1)) <= 0:
        return None
    lane, grown, recommendation = pool.lane, None, None
    if error.kind == "out-of-memory" and (growth := more_memory(tx, lane.queue, configuration)):
        grown, news, recommendation = growth.configuration, growth.news, growth.recommendation
        lane = lane.resized(grown)
    else:
        rules = pooled_outcomes.RetryRules(codes.fatal_exit_codes, codes.transient_exit_codes)
        retries = rules.retries_after(error, retries or 0)
        news = "failed, and it is tried again: " + error.cause.partition("\n")[0][:MAX_QUOTED]
    if retries is None:
        return None
    message = f"Attempt {held.number} {news}"
    left, pause = RetryBudget(retries, seconds), pooled_outcomes.pause_after(held.number)
    return Requeue(held.attempt, "", lane.key, message, left, grown, recommendation, pause)


def _pieces(last: logs.Piece | None, output: bytes, limit: LogLimit) -> list[logs.Piece]:
    start, pieces = last.ends_at if last else 0, []
    is_small = last and last.ends_at - last.starts_at + len(output) < min(SMALL_PIECE_BYTES, limit.piece)
    if last and is_small and (earlier := last.text()) is not None:
        start, output = last.starts_at, earlier + output
    for part in log_rules.split(output, limit.piece):
        pieces.append(logs.Piece.of(start, part))
        start += len(part)
    return pieces
