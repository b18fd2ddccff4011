"""Sends webhooks, which tell a run's address at least once that the run has ended."""

import threading
from collections import Counter
from functools import cached_property
from queue import SimpleQueue

import msgspec
import structlog

from nexus.access.webhooks import prefix_of
from nexus.errors import NexusError
from nexus.outgoing import CallFailed, HttpClient
from nexus.runs.records import Run, timestamp
from nexus.runtime.context import Context, Controller, Pause
from nexus.service.reading.links import result_link
from nexus.store.queries import deliveries, runs
from nexus.store.queries.deliveries import Delivery, Receipt

log = structlog.get_logger()

CALLS_PER_ORIGIN = 8  # With this limit, a slow receiver holds up only its own webhooks.
ANSWER_SECONDS = 15
CLAIM_SECONDS = 60
RETRY_SECONDS = (1, 5, 30, 120, 600, 1800, 3600, 7200, 14_400, 28_800, 28_800)
GONE = 410
MAX_PAUSE_SECONDS = 5


class WebhookSender:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._under_way: Counter[str] = Counter()
        self._receipts: SimpleQueue[Receipt] = SimpleQueue()

    def step(self) -> Pause:
        context = self._context
        if receipts := [self._receipts.get() for _ in range(self._receipts.qsize())]:
            self._under_way.subtract(receipt.delivery.origin for receipt in receipts)
            context.quarantine.handle(
                "webhooks",
                receipts,
                lambda receipt: receipt.delivery.run_id,
                lambda some: context.write(deliveries.settle, some),
            )
        now = context.database.clock()
        waits = {
            origin: due_at - now
            for origin, due_at in context.database.read(deliveries.next_due).items()
            if self._under_way[origin] < CALLS_PER_ORIGIN
        }
        if room := {
            origin: CALLS_PER_ORIGIN - self._under_way[origin] for origin in waits if waits[origin] <= 0
        }:
            for delivery in context.write(deliveries.claim, room, CLAIM_SECONDS):
                self._under_way[delivery.origin] += 1
                threading.Thread(
                    target=self._deliver, args=[self._http, delivery], name="webhook", daemon=True
                ).start()
        return min(max(0, min(waits.values())), MAX_PAUSE_SECONDS) if waits else None

    @cached_property
    def _http(self) -> HttpClient:
        return HttpClient(ANSWER_SECONDS)

    def _deliver(self, http: HttpClient, delivery: Delivery) -> None:
        status = None
        try:
            run = self._context.database.read(runs.get, delivery.run_id)
            status = self._post(http, run) if run else GONE
            reason = None if 200 <= status < 300 else f"it answered {status}"
        except (NexusError, CallFailed) as error:
            reason = str(error).rstrip(".")
        except Exception as error:  # The error's text may repeat the address, so it is left out.
            reason = f"it could not be sent ({type(error).__name__})"
        self._receipts.put(_receipt(delivery, reason, is_refused=status == GONE))
        self._context.notifier.notify(Controller.WEBHOOKS)

    def _post(self, http: HttpClient, run: Run) -> int:
        context, address = self._context, run.webhook or ""
        # The operator may have withdrawn the prefix since.
        prefix = prefix_of(address, context.webhook_prefixes)
        facts = {
            "id": run.id,
            "algorithm": run.algorithm,
            "stage": run.stage,
            "tag": run.tag,
            "sweep": run.sweep_id,
            "row": run.sweep_row,
            "cause": run.failure_cause,
            "resultUri": result_link(context, run),
        }
        body = msgspec.json.encode(
            {"type": "run.finished", "timestamp": timestamp(run.finished_at or 0), "data": facts}
        )
        proof = context.credentials.webhook_headers(prefix, run.id, context.database.clock(), body)
        headers = {"Content-Type": "application/json", "User-Agent": "nexus", **proof}
        return http.call("POST", address, max_bytes=0, content=body, headers=headers).status


def _receipt(delivery: Delivery, reason: str | None, *, is_refused: bool) -> Receipt:
    subject = f"Its webhook at {delivery.origin}"
    if reason is None:
        return Receipt(delivery, None, f"{subject} was delivered.")
    log.warning(
        "webhook_failed", run=delivery.run_id, origin=delivery.origin, tries=delivery.tries, reason=reason
    )
    if is_refused or delivery.tries > len(RETRY_SECONDS):
        return Receipt(delivery, None, f"{subject} was given up at try {delivery.tries}: {reason}.")
    message = f"{subject} failed, and will be retried for a day: {reason}." if delivery.tries == 1 else None
    return Receipt(delivery, RETRY_SECONDS[delivery.tries - 1], message)
