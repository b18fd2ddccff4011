import pytest

from nexus.access.webhooks import prefix_of
from nexus.catalog.manifests import read_manifest
from nexus.errors import InvalidRequest
from nexus.templates.schemas import ParameterSchema
from tests.support.manifests import asking, queue, template
from tests.support.receiver import receiver

PREFIXES = ["https://hooks.example.test/team", "http://other.example.test:8080"]


def problems(**spec):
    return " ".join(map(str, read_manifest(template("a", **spec), "file", "forbid").problems))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"dispatch": {"parameterSchema": {"properties": {"n": {"type": "int"}}}}}, "`properties.n.type`"),
        ({"dispatch": {"parameterSchema": {"pattern": "(?=a)"}}}, "regex"),
        ({"dispatch": {"memoryGrowth": {"max": "1Gi"}}}, "limits.memory"),
        ({"dispatch": {"memoryGrowth": {"max": "1Gi"}}, "computeResources": asking()}, "not above"),
        (
            {"dispatch": {"memoryGrowth": {"max": "2Gi"}}, "computeResources": asking(), "transient": [137]},
            "137",
        ),
        ({"dispatch": {"replicas": 2, "function": "work:echo"}}, "once for each member"),
        ({"dispatch": {"podTemplate": {"spec": {"terminationGracePeriodSeconds": -5}}}}, "GracePeriod"),
    ],
)
def test_an_option_that_cannot_work_is_refused_at_load(spec, cause):
    assert cause in problems(**spec)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"guaranteed": {"pods": 0.5}}, "whole number"),
        ({"guaranteed": {"pods": 5}, "maxRunning": 2}, "above the maxRunning"),
        ({"guaranteed": {"cpu": 5}, "quota": {"cpu": 2}}, "above the quota"),
        ({"guaranteed": {"cpus": 5}}, "is not a resource"),
    ],
)
def test_a_guarantee_that_cannot_be_kept_is_refused_at_load(spec, cause):
    assert cause in " ".join(map(str, read_manifest(queue("a", **spec), "file", "forbid").problems))


def test_a_schema_fetches_nothing(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with receiver() as server:
        for address in (server.prefix, (tmp_path / "schema.json").as_uri()):
            assert "parameterSchema" in problems(dispatch={"parameterSchema": {"$ref": address}})

    assert server.calls == []


def test_a_schema_keeps_its_nulls():
    schema = {"properties": {"a": {"const": None}}}

    entry = read_manifest(template("a", dispatch={"parameterSchema": schema}), "file", "forbid")

    assert entry.spec.as_manifest()["dispatch"]["parameterSchema"] == schema


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (b'{"stops": [{"kg": 1}, {"kg": "x"}]}', '`stops[1].kg`: "x" is not of type "number"'),
        (b'{"name": "%s!"}' % (b"a" * 100_000), "does not match"),
        (b'{"stops": [{"kg": 1e999}]}', "out of range"),
        (b'{"nmae": 1}', "'nmae' was unexpected"),
    ],
    ids=["nested", "backtracking", "huge", "unknown"],
)
def test_a_refusal_names_the_field_and_stays_short(parameters, cause):
    fields = {"stops": {"items": {"properties": {"kg": {"type": "number"}}}}, "name": {"pattern": "^(a+)+$"}}

    with pytest.raises(InvalidRequest) as refusal:
        ParameterSchema({"properties": fields, "additionalProperties": False}).check(
            "a", memoryview(parameters)
        )

    assert (cause in str(refusal.value), len(str(refusal.value)) < 400) == (True, True)


@pytest.mark.parametrize(
    "address", ["https://hooks.example.test/team", "HTTPS://Hooks.example.test:443/team/a?b=/.."]
)
def test_a_webhook_under_a_prefix_is_allowed(address):
    assert prefix_of(address, PREFIXES) == PREFIXES[0]


@pytest.mark.parametrize(
    "address",
    [
        "http://hooks.example.test/team",
        "https://hooks.example.test/teams",
        "https://hooks.example.test:444/team",
        "https://hooks.example.test/team/../admin",
        "https://hooks.example.test/team/%2E%2e/admin",
        "https://hooks.example.test/team/..;/admin",
        "https://hooks.example.test/team/..\\admin",
        "https://hooks.example.test/team\n",
        "http://other.example.test:8080@third.example.test/",
        "http://other.example.test.third.test:8080/",
    ],
)
def test_any_other_is_refused(address):
    with pytest.raises(InvalidRequest):
        prefix_of(address, PREFIXES)
