"""How far a runner fetches ahead, and when it gives runs back."""

from nexus.runner.supervision.execution import MAX_AHEAD, Pace


def after(*durations):
    pace = Pace()
    for seconds in durations:
        pace.note(seconds)
    return pace


def test_it_fetches_ahead_only_what_its_recent_runs_vouch_for():
    assert [after(*[0.0001] * count).ahead for count in (0, 5, 5000)] == [0, 15, MAX_AHEAD]
    assert after(*[0.0625] * 100).ahead == 16
    assert (after(*[0.001] * 500, 2).ahead, after(*[0.001] * 500, 2, 2).ahead) == (30, 0)


def test_a_run_that_is_a_little_slow_sends_the_others_back_only_if_a_runner_may_be_idle():
    pace = after(*[0.001] * 100)

    assert [pace.is_held_up(seconds, others_have_work=False) for seconds in (0.05, 0.2)] == [False, True]
    assert [pace.is_held_up(seconds, others_have_work=True) for seconds in (0.2, 0.5)] == [False, True]
