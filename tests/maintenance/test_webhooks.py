import pytest

from nexus.maintenance.deliveries import CALLS_PER_ORIGIN, CLAIM_SECONDS, RETRY_SECONDS, Sender
from nexus.store.queries import deliveries
from tests.support.endings import fail
from tests.support.processes import eventually
from tests.support.receiver import receiver


@pytest.fixture
def hooks(pipeline):
    with receiver() as server:
        pipeline.context.webhook_prefixes = (server.prefix,)
        yield server


def ended(pipeline, hooks):
    fail(pipeline, run_id := pipeline.submit(webhook=f"{hooks.prefix}/a"))
    return run_id


def try_once(pipeline):
    """Each call uses a new webhook sender, as after a restart."""
    sender, notifications = Sender(pipeline.context), len(pipeline.notifier.notifications)
    sender.step()
    eventually(lambda: len(pipeline.notifier.notifications) > notifications)
    sender.step()


def test_a_redirect_is_not_followed_and_the_signed_call_is_repeated_after_a_restart(pipeline, hooks):
    run_id = ended(pipeline, hooks)
    hooks.statuses.append(307)

    try_once(pipeline)
    assert "it answered 307" in pipeline.history(run_id)[-1]
    pipeline.clock.now += RETRY_SECONDS[0]
    try_once(pipeline)

    ours, others = map(pipeline.context.credentials.webhook_secret, (hooks.prefix, f"{hooks.prefix}/b"))
    assert [(call.path, call.headers["webhook-id"]) for call in hooks.calls] == [("/hooks/a", run_id)] * 2
    assert [(call.is_signed_with(ours), call.is_signed_with(others)) for call in hooks.calls] == [
        (True, False)
    ] * 2
    assert (hooks.calls[0].data["cause"], pipeline.database.read(deliveries.next_due)) == ("it broke", {})


def test_a_withdrawn_prefix_gets_no_call_and_is_given_up_in_the_end(pipeline, hooks):
    run_id = ended(pipeline, hooks)
    pipeline.context.webhook_prefixes = ()

    for seconds in (0, *RETRY_SECONDS):
        pipeline.clock.now += seconds
        try_once(pipeline)

    assert (hooks.calls, pipeline.database.read(deliveries.next_due)) == ([], {})
    assert "was given up at try 12: `webhook` is under none" in pipeline.history(run_id)[-1]


def test_a_hanging_receiver_holds_up_no_other_and_a_crash_loses_no_call(pipeline, hooks):
    hooks.answering.clear()
    stuck = {ended(pipeline, hooks) for _ in range(CALLS_PER_ORIGIN + 2)}
    with receiver() as healthy:
        pipeline.context.webhook_prefixes += (healthy.prefix,)
        ended(pipeline, healthy)
        Sender(pipeline.context).step()
        eventually(lambda: healthy.calls and len(hooks.calls) == CALLS_PER_ORIGIN)

        hooks.calls.clear()
        hooks.answering.set()
        pipeline.clock.now += CLAIM_SECONDS
        successor = Sender(pipeline.context)
        eventually(lambda: successor.step() is None and not pipeline.database.read(deliveries.next_due))

    assert {call.data["id"] for call in hooks.calls} == stuck


def test_a_receiver_that_answers_a_byte_at_a_time_is_given_up_at_the_deadline(pipeline, hooks, monkeypatch):
    monkeypatch.setattr("nexus.maintenance.channels.ANSWER_SECONDS", 0.5)
    hooks.trickles = True
    run_id = ended(pipeline, hooks)

    try_once(pipeline)

    assert "no whole answer within 0.5 s" in pipeline.history(run_id)[-1]
