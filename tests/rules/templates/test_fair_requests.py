"""A quota counts requests, so no caller can use much while requesting little."""

import json

import pytest

from nexus.errors import InvalidRequest
from nexus.templates.tiers import requests_in_effect
from tests.rules.templates.test_job import configure
from tests.support.manifests import queue, template

HALF = {"requests": {"cpu": "1", "memory": "1Gi"}, "limits": {"cpu": "2", "memory": "2Gi"}}
UNBOUNDED = {"requests": {"cpu": "1"}}


def requests_with(resources, override):
    manifest = template("a", computeResources=resources)
    return requests_in_effect(configure("a", {"computeResources": override}, manifest).spec)


@pytest.mark.parametrize(
    ("resources", "override"), [(HALF, {"limits": {"cpu": "0"}}), ({"cpuLimit": "2"}, {"cpuLimit": "0"})]
)
def test_a_limit_cannot_be_lifted(resources, override):
    with pytest.raises(InvalidRequest, match="would mean no limit"):
        requests_with(resources, override)


@pytest.mark.parametrize(
    ("resources", "override", "expected"),
    [
        (HALF, {"requests": {"cpu": "1m"}, "limits": {"cpu": "8"}}, {"cpu": "4000m", "memory": "1Gi"}),
        (HALF, {"requests": {"cpu": "0", "memory": "1Mi"}}, {"cpu": "1000m", "memory": "1024Mi"}),
        ({"cpuLimit": "2"}, {"cpuLimit": "8", "requests": {"cpu": "200m"}}, {"cpu": "800m"}),
        (
            {"limits": {"cpu": "2"}, "requests": {"memory": "1Gi"}},
            {"requests": {"cpu": "1"}},
            {"cpu": "2000m", "memory": "1Gi"},
        ),
        (UNBOUNDED, {"requests": {"cpu": "1m"}}, {"cpu": "1000m"}),
        ({}, {"requests": {"cpu": "1m"}, "limits": {"cpu": "8"}}, {"cpu": "800m"}),
        (HALF, {"limits": {"cpu": "8", "memory": "8Gi"}}, {"cpu": "4000m", "memory": "4096Mi"}),
        (HALF, {"limits": {"cpu": "1"}, "requests": {"cpu": "500m"}}, {"cpu": "500m", "memory": "1Gi"}),
        (UNBOUNDED, {"limits": {"cpu": "8"}}, {"cpu": "1"}),
        (UNBOUNDED, {"limits": {"cpu": "100m"}}, {"cpu": "100m"}),
    ],
)
def test_a_request_is_at_least_the_templates_share_of_its_limit(resources, override, expected):
    assert requests_with(resources, override) == expected


def submit(pipeline, quota, resources, override=None, **spec):
    pipeline.define(queue("team", quota=quota), template("a", computeResources=resources, **spec))
    overrides = override and json.dumps({"computeResources": override}).encode()
    return pipeline.submit("a", queue="team", overrides=overrides)


def test_a_run_that_a_quota_could_not_count_is_refused(pipeline):
    for quota, resources, override in [
        ({"cpu": "8"}, {}, None),
        ({"cpu": "8"}, {"requests": {"cpu": "0"}, "limits": {"cpu": "8"}}, None),
        ({"cpu": "8"}, {}, {"requests": {"cpu": "1m"}}),
        ({"memory": "8Gi"}, UNBOUNDED, None),
        ({"ephemeral-storage": "8Gi"}, HALF, None),
    ]:
        with pytest.raises(InvalidRequest, match=f"queue team has a quota of {next(iter(quota))}"):
            submit(pipeline, quota, resources, override)

    assert pipeline.all_runs() == []


def test_a_run_need_not_request_what_it_cannot_use_unasked(pipeline):
    accepted = [
        submit(pipeline, {"nvidia.com/gpu": "8"}, {}),
        submit(pipeline, {"cpu": "8"}, {}, {"limits": {"cpu": "1"}}),
        submit(pipeline, {"cpu": "8"}, HALF, dispatch={"tier": "batch"}),
    ]

    assert pipeline.stages(*accepted) == ["BUFFERED"] * 3
