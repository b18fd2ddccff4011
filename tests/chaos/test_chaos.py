import pytest

from tests.chaos.trial import hold_trial


@pytest.mark.slow
def test_a_short_trial_with_every_kind_of_fault(tmp_path):
    faults, violations = hold_trial(tmp_path, runs=300, seed=1)

    assert len(faults) == 9
    assert {name: found for name, found in violations.items() if found} == {}
