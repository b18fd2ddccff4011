"""Which queue may run what, and what one team can learn of another."""

import json
import re
from types import SimpleNamespace

import pytest

from nexus.access.rights import Caller, Grant, Role
from nexus.errors import Forbidden, InvalidRequest
from nexus.sync.rules.destinations import wanted_on
from tests.access.test_routes import CLOSED
from tests.support.manifests import PUT, asking, queue, template, workgroup
from tests.support.nexus import bearer
from tests.support.processes import eventually
from tests.support.runners import pooled

USES_SECRET = {"mappedEnvironmentVariables": [{"secretRef": {"name": "warehouse", "optional": True}}]}
MANIFESTS = [
    *(workgroup(name, "local") for name in ("small", "large")),
    workgroup("keyed", "local", podTemplate={"spec": {"imagePullSecrets": [{"name": "key"}]}}),
    queue("pricing", namespace="pricing"),
    queue("routing", namespace="routing", workgroups=["small", "keyed"]),
    queue("research", algorithms=["open", "listed-by-queue"]),
    *(queue(name) for name in ("plain", "other")),
    template("open"),
    template("on-large", workgroup="large"),
    template("on-keyed", workgroup="keyed"),
    template("for-pricing", dispatch={"queues": ["pricing"]}),
    template("pricings-usual", dispatch={"queue": "pricing"}),
    template("plains-secret", dispatch={"queue": "plain"}, runtimeEnvironment=USES_SECRET),
    template("nobodys-secret", runtimeEnvironment=USES_SECRET),
    template("listed-by-queue", runtimeEnvironment=USES_SECRET),
]


def member_of(name):
    return Caller(f"token:{name}", (Grant(Role.SUBMITTER, queues=(name,)),))


@pytest.mark.parametrize(
    ("algorithm", "allowed"),
    [
        ("open", "pricing routing research plain other"),
        ("on-large", "pricing plain other"),
        ("on-keyed", "routing"),
        ("for-pricing", "pricing"),
        ("pricings-usual", "pricing"),
        ("plains-secret", "plain"),
        ("nobodys-secret", "plain other"),
        ("listed-by-queue", "research plain other"),
    ],
)
def test_a_template_runs_only_in_the_queues_that_may_have_it(pipeline, algorithm, allowed):
    pipeline.define(*MANIFESTS)

    def is_accepted(name):
        try:
            return pipeline.submit(algorithm, queue=name, caller=member_of(name))
        except (Forbidden, InvalidRequest):
            return False

    assert list(filter(is_accepted, ["pricing", "routing", "research", "plain", "other"])) == allowed.split()


def test_a_repeated_request_is_checked_again_for_another_caller_and_after_a_change(pipeline):
    pipeline.define(*MANIFESTS)
    pricing, plain = member_of("pricing"), member_of("plain")

    first = pipeline.run(pipeline.submit("open", caller=pricing))
    pipeline.clock.now += 5
    again = pipeline.run(pipeline.submit("open", caller=pricing))
    others = pipeline.run(pipeline.submit("open", caller=plain))

    assert again.received_at == first.received_at + 5
    assert [(run.queue, run.submitted_by) for run in (again, others)] == [
        ("pricing", pricing.name),
        ("plain", plain.name),
    ]
    pipeline.define(queue("plain"), queue("pricing"), template("open", dispatch={"queues": ["pricing"]}))
    with pytest.raises(Forbidden, match="Queue plain may not run open"):
        pipeline.submit("open", caller=plain)


def test_secrets_are_wanted_only_where_a_queue_may_use_them_even_after_that_queue_is_deleted(pipeline):
    manifests = [
        each for each in MANIFESTS if each["metadata"]["name"] in ("keyed", "on-keyed", "routing", "pricing")
    ]
    manifests += [
        template("labs", runtimeEnvironment=USES_SECRET),
        queue("lab", namespace="lab", algorithms=["labs"]),
    ]

    def wanted():
        pipeline.define(*manifests)
        resources = (each for each in manifests if each["kind"] != "Queue")
        originals = {
            (item := f"{each['kind']}/{each['metadata']['name']}"): SimpleNamespace(item=item, resource=each)
            for each in resources
        }
        return {item for item in wanted_on(["local"], originals, pipeline.queues.tenants) if "Secret" in item}

    assert wanted() == {"Secret/routing/key", "Secret/lab/warehouse"}
    manifests.pop()
    assert wanted() == {"Secret/routing/key"}
    with pytest.raises(InvalidRequest, match="its manifest was deleted"):
        pipeline.submit("labs", caller=member_of("lab"))


def test_a_members_run_goes_to_its_queue_namespace_and_workgroup_and_cannot_leave_them(pipeline):
    pipeline.define(*MANIFESTS)
    member = member_of("routing")

    run = pipeline.run(pipeline.submit("open", caller=member))

    configuration = pipeline.context.configuration(run.configuration_id)
    assert (run.queue, configuration.namespace, configuration.spec.workgroup_ref.name) == (
        "routing",
        "routing",
        "small",
    )
    with pytest.raises(InvalidRequest, match="may not use the workgroup large, only small, keyed"):
        pipeline.submit("open", caller=member, overrides=b'{"workgroupRef": {"name": "large"}}')


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("versionTag", {"container": {"versionTag": "other"}}),
        ("workgroupRef", {"workgroupRef": {"name": "small"}}),
        ("computeResources", {"computeResources": {"limits": {"memory": "9Gi"}}}),
        ("deadlineSeconds", {"runtimeEnvironment": {"deadlineSeconds": 9}}),
        ("maximumRetries", {"runtimeEnvironment": {"maximumRetries": 9}}),
        ("priority", None),
    ],
)
def test_any_override_can_be_forbidden(pipeline, name, change):
    forbidden = {"one": [name], "every": ["all"], "another": ["priority" if change else "versionTag"]}
    templates = [
        template(each, computeResources=asking(), dispatch={"forbiddenOverrides": names})
        for each, names in forbidden.items()
    ]
    pipeline.define(*MANIFESTS, *templates)
    request = {"overrides": json.dumps(change).encode()} if change else {"priority": 5}

    for each in ("one", "every"):
        assert pipeline.submit(each)
        with pytest.raises(InvalidRequest, match=f"forbids another `{name}`"):
            pipeline.submit(each, **request)
    assert pipeline.submit("another", **request)


def test_a_member_of_another_team_finds_nothing_of_the_first_teams_on_any_route(start_server):
    """Every name and value of the first team has `acme` in it."""
    own = {"queue": "acme-queue"}
    script = f'echo acme-log; echo acme-file | {PUT} "$NEXUS_FILES_URL/acme.txt"; '
    script += f'echo acme-result | {PUT} "$NEXUS_RESULT_URL"'
    server = start_server(
        queue("acme-queue", namespace="acme-space", workgroups=["acme-pool"], maxRunning=3),
        queue("ours", namespace="ours"),
        workgroup("acme-pool", "local"),
        template("acme-solver", script, dispatch=own),
        template("acme-broken", command=" ", dispatch=own),
        pooled("acme-pooled", dispatch=own),
        template("shared", "exec sleep 600", dispatch={"queues": ["acme-queue", "ours"]}),
    )
    theirs = bearer(server.new_token("acme-token", "--queue", "acme-queue"))
    members = [
        bearer(server.new_token(role, "--queue", "ours", "--role", role))
        for role in ("submitter", "operator")
    ]
    operator = dict(server.http.headers)
    server.http.headers.update(theirs)
    sweep, (done,) = server.sweep("acme-solver", [{"acme-parameter": 1}])
    assert server.result(done) == b"acme-result\n"
    live = [server.submit("acme-pooled"), *(server.submit("shared", tag="common") for _ in range(3))]
    server.started(live[1])
    digest = server.http.get(f"/api/v1/runs/{done}/files").json()["items"][0]["sha256"]
    server.http.headers.update(members[0])
    mine = server.started(server.submit("shared", tag="common"))["id"]
    server.http.headers.update(operator)
    eventually(lambda: "acme" in server.http.get("/api/v1/usage").text)

    def answers(headers, run_id, algorithm):
        values = {"algorithm": algorithm, "template": algorithm, "sweep_id": sweep, "sha256": digest}
        values |= {"run_id": run_id, "request_id": run_id, "tag": "common", "name": "acme-queue"}
        body = {"ids": [run_id], "algorithm": algorithm, "after": [run_id], "parent": run_id}
        for method, path in CLOSED:
            address = re.sub(r"\{(\w+)[^}]*\}", lambda match: values.get(match[1], "acme.txt"), path)
            for sent in (
                [None] if method == "GET" else [{}, *({key: value} for key, value in body.items()), body]
            ):
                filters = (
                    {"by": "queue,submitter,algorithm,shard"} if path.endswith("usage") else {"duration": 0}
                )
                answer = server.http.request(method, address, params=filters, headers=headers, json=sent)
                assert answer.status_code < 500, (method, path, answer.text)
                # A refusal may repeat what the caller itself has sent.
                told = answer.text
                for word in (*(each for each in values.values() if each in f"{address} {sent}"), "acme.txt"):
                    told = told.replace(word, "") if answer.is_error else told
                yield method, path, told

    def findings(headers, run_id, algorithm):
        signs = "|".join(["acme", sweep, done, *live])
        return [each for each in answers(headers, run_id, algorithm) if re.search(signs, each[2])]

    viewer = bearer(server.new_token("viewer", "--role", "viewer"))
    assert len({path for _, path, _ in findings(viewer, done, "acme-solver")}) > 15
    for member in members:
        assert findings(member, done, "acme-solver") + findings(member, live[1], "shared") == []
    assert [server.get(each)["finished"] for each in live] == [False] * 4
    assert findings(members[0], mine, "shared") == []
    assert server.result(done) == b"acme-result\n"
