"""Run by the SDK's own interpreter: makes each of its calls, and prints what they gave as JSON."""

import asyncio
import json
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from adapta.logs import SemanticLogger
from adapta.logs.models import LogLevel
from nexus_client_sdk.clients.nexus_receiver_client import NexusReceiverClient
from nexus_client_sdk.clients.nexus_scheduler_client import NexusSchedulerClient
from nexus_client_sdk.models.access_token import AccessToken
from nexus_client_sdk.models.receiver import SdkCompletedRunResult
from nexus_client_sdk.models.scheduler import SdkCustomRunConfiguration, SdkParentRequest
from nexus_client_sdk.nexus.async_extensions.nexus_receiver_async_client import NexusReceiverAsyncClient
from nexus_client_sdk.nexus.async_extensions.nexus_scheduler_async_client import NexusSchedulerAsyncClient

URL, OUTPUT, TOKEN = sys.argv[1:]
LOGGER = SemanticLogger().add_log_source(
    log_source_name="test", min_log_level=LogLevel.ERROR, is_default=True
)


def token():
    return AccessToken(TOKEN, AccessToken.empty().valid_until)


scheduler = NexusSchedulerClient.create(URL, LOGGER, token)
receiver = NexusReceiverClient(URL, LOGGER, token)


def error_of(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return [type(error).__name__, str(error)]
    return None


def create_and_await():
    run_id = scheduler.create_run({"big": 2**70, "nothing": None}, "echo")
    result = scheduler.await_run(run_id, "echo", poll_interval_seconds=1)
    return asdict(result) | {"verdicts": [scheduler.is_finished(result), scheduler.has_succeeded(result)]}


def failure():
    return asdict(scheduler.await_run(scheduler.create_run({}, "fatal"), "fatal", poll_interval_seconds=1))


def metadata():
    overrides = SdkCustomRunConfiguration.create(
        version="9.9",
        workgroup_name="other-pool",
        cpu_limit="3",
        memory_limit="3Gi",
        cpu_request="1",
        memory_request="1Gi",
        max_deadline_seconds=77,
        max_retries=4,
    )
    parent = SdkParentRequest.create(algorithm_name="silent", request_id=scheduler.create_run({}, "silent"))
    run_id = scheduler.create_run({}, "new-form", overrides, parent, tag="described", dry_run=True)
    return asdict(scheduler.get_request_metadata(run_id, "new-form"))


def tags():
    ids = [scheduler.create_run({}, name, tag="a/b c+") for name in ("silent", "echo", "echo")]
    latest = scheduler.await_tagged(["a/b c+"], "echo", poll_interval_seconds=1, report_progress=False)
    return {
        "ids": ids,
        "latest": [result.request_id for result in latest],
        "all": [result.request_id for result in scheduler.get_run_results("a/b c+")],
        "filtered": [result.request_id for result in scheduler.get_run_results("a/b c+", "silent")],
        "unused": [result.request_id for result in scheduler.get_run_results("unused")],
    }


def cancel():
    results = []
    for policy in ("Background", "Foreground", "Orphan"):
        run_id = scheduler.create_run({}, "hold")
        scheduler.cancel_run(run_id, "hold", "planner", "stale", policy)
        results.append(asdict(scheduler.get_run_result(run_id, "hold")))
    return results


def report():
    results = []
    for outcome in ({"result_uri": "/results/r.json"}, {"error": ValueError("boom")}):
        run_id = scheduler.create_run({}, "hold")
        before = receiver.check_run("hold", run_id)
        receiver.complete_run(SdkCompletedRunResult.create(**outcome), "hold", run_id)
        checks = [before, receiver.check_run("hold", run_id)]
        results.append(asdict(scheduler.get_run_result(run_id, "hold")) | {"checks": checks})
    return results


def errors():
    return {
        "algorithm": error_of(scheduler.create_run, {}, "ecko"),
        "metadata": error_of(scheduler.get_request_metadata, "unknown", "echo"),
        "cancel": error_of(scheduler.cancel_run, "unknown", "echo", "planner", "stale"),
        "size": error_of(scheduler.create_run, {"a": "x" * 2_000_000}, "echo"),
    }


async def asynchronous():
    client = NexusSchedulerAsyncClient(URL, LOGGER, token)
    whole = await client.create_and_await({}, "echo", tag="async", poll_interval_seconds=1)
    held = await client.create_run({}, "hold")
    outcome = SdkCompletedRunResult.create(result_uri="/results/async.json")
    await NexusReceiverAsyncClient(URL, LOGGER, token).complete_run(outcome, "hold", held)
    awaited = await client.await_tagged(["async"], "echo", poll_interval_seconds=1, report_progress=False)
    return {
        "create_and_await": whole.status,
        "await_run": (await client.await_run(held, "hold", poll_interval_seconds=1)).result_uri,
        "get_request_metadata": (await client.get_request_metadata(whole.request_id, "echo")).tag,
        "get_run_results": [result.status for result in await client.get_run_results("async")],
        "await_tagged": [result.status for result in awaited],
    }


answers = {}
for call in (create_and_await, failure, metadata, tags, cancel, report, errors, asynchronous):
    try:
        answers[call.__name__] = asyncio.run(call()) if call is asynchronous else call()
    except Exception:
        answers[call.__name__] = traceback.format_exc()
# One process has one set of credentials, so this comes last.
answers["stranger"] = error_of(
    NexusSchedulerClient.create(URL, LOGGER, AccessToken.empty).create_run, {}, "silent"
)
Path(OUTPUT).write_text(json.dumps(answers, default=bytes.decode))
