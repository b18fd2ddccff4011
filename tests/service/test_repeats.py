"""A repeat gets the run that it made before, and a different request never does."""

from functools import partial
from itertools import permutations

import msgspec
import pytest

from nexus.access.rights import ANYONE
from nexus.errors import BatchRefused, Conflict
from nexus.runs.ids import run_ids
from nexus.service.submit.intake import Batch, Submission
from nexus.store.transitions.accept import Acceptor, Idempotency
from tests.dispatcher.test_gates import start_sweep


@pytest.mark.parametrize("is_stored_before", [True, False])
def test_each_request_under_one_key_in_one_commit_is_compared(pipeline, is_stored_before):
    preparer, ids = pipeline.intake.preparer(ANYONE, None), run_ids()
    store = partial(pipeline.context.writer.write_each, Acceptor().operation)

    def request(key, digest):
        return preparer.prepare(next(ids), Submission("sleep", msgspec.Raw(b"{}")), Idempotency(key, digest))

    for order in permutations(["same", "other"]):
        first, *later = (request(order[0], digest) for digest in ("same", *order))
        if is_stored_before:
            store([first])
        answers = store(later if is_stored_before else [first, *later])
        by_request = dict(zip(order, answers[-2:], strict=True))

        assert (by_request["same"], type(by_request["other"])) == (first.id, Conflict)


def test_a_repeat_may_have_another_start_time_only_if_it_says_that_the_time_varies(pipeline):
    def submit(key, delay, **fields):
        return pipeline.submit(key=key, not_before=pipeline.clock() + delay, **fields)

    assert submit("a", 60, not_before_varies=True) == submit("a", 61, not_before_varies=True)
    submit("b", 60)
    with pytest.raises(Conflict):
        submit("b", 61)


def test_a_sweeps_row_is_compared_by_its_parameters_and_not_by_their_checksum_or_order(pipeline):
    sweep = start_sweep(pipeline, None)

    def send(parameters):
        return pipeline.intake.submit_all(Batch([Submission("sleep", msgspec.Raw(parameters))], sweep))

    first = send(b'{"a":"plumless","b":1}')

    assert send(b'{"b": 1, "a": "plumless"}') == first
    with pytest.raises(BatchRefused, match="Row 1 has other parameters"):
        send(b'{"a":"buckeroo","b":1}')  # The two words have the same CRC-32.
