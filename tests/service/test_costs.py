"""Work on many runs takes a few statements, and not some for each run."""

import msgspec
import pytest

from nexus.access.rights import ANYONE
from nexus.errors import InvalidRequest, TooLarge, Unavailable
from nexus.runtime.budget import MemoryBudget
from nexus.service.retry import retry
from nexus.service.submit.intake import Batch, Submission
from tests.maintenance.test_retention import LARGE
from tests.support.endings import cancel_run
from tests.support.manifests import template
from tests.support.statements import statements


def test_a_long_chain_fails_in_a_few_statements_and_each_link_names_the_last(pipeline):
    chain = [pipeline.submit()]
    for _ in range(100):
        chain.append(pipeline.submit(after=(chain[-1],)))
    pipeline.release()
    cancel_run(pipeline, chain[0])

    with statements() as seen:
        pipeline.release()

    assert len(seen) < 50
    fates = ["CANCELLED", *["SCHEDULING_FAILED"] * 99]
    assert [pipeline.history(run_id)[-1] for run_id in chain[1:]] == [
        f"It was to start after run {upstream}, which ended {fate}."
        for upstream, fate in zip(chain, fates, strict=False)
    ]
    assert chain[-2] in pipeline.run(chain[-1]).failure_cause


def test_many_runs_are_retried_in_a_few_statements(pipeline):
    pipeline.intake.submit_all(Batch([Submission("sleep", msgspec.Raw(b"{}"), dry_run=True)] * 200))
    earlier = pipeline.all_runs()

    with statements() as seen:
        answers = retry(pipeline.context, pipeline.intake, ANYONE, earlier)

    assert (len(set(answers.values())), len(seen) < 30) == (200, True)


def test_a_retry_counts_its_payload_against_the_cap_and_leaves_no_object_if_it_is_refused(pipeline):
    earlier = [pipeline.run(pipeline.submit(parameters=LARGE, dry_run=True))]
    memory = pipeline.context.memory = MemoryBudget(len(LARGE) * 3 // 2)

    with memory.hold(len(LARGE), "Another request"), pytest.raises(Unavailable):
        retry(pipeline.context, pipeline.intake, ANYONE, earlier)

    assert len(pipeline.objects()) == 1
    assert isinstance(retry(pipeline.context, pipeline.intake, ANYONE, earlier)[earlier[0].id], str)


def test_large_parameters_are_checked_in_another_process_and_counted_as_objects(pipeline, monkeypatch):
    schema = {"properties": {"a": {"items": {"type": "integer"}}}}
    pipeline.define(template("typed", dispatch={"parameterSchema": schema}))
    monkeypatch.setattr("nexus.templates.schemas.ParameterSchema.check", None)
    numbers = b'{"a": [' + b"1, " * 400_000

    assert pipeline.submit("typed", numbers + b"2]}")
    with pytest.raises(InvalidRequest, match=r"`a\[400000\]`: .* is not of type"):
        pipeline.submit("typed", numbers + '"å"]}'.encode())
    pipeline.context.memory = MemoryBudget(2 * len(numbers))
    with pytest.raises(TooLarge, match="--max-bytes-in-flight"):
        pipeline.submit("typed", numbers + b"2]}")
