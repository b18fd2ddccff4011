import importlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import grpc
import httpx2
import pytest
import yaml
from google.protobuf.json_format import ParseDict

from tests.extender.stock import CHOICES, config, request, serving
from tests.support.nexus import nexus
from tests.support.processes import eventually
from tests.support.programs import run

FAVOURITE = {"name": "tests.plugins.samples:Favourite", "args": {"label": "liked"}}


@pytest.fixture
def generated(tmp_path, monkeypatch):
    schemas = files("nexus.extender")
    outputs = (f"--{kind}_out={tmp_path}" for kind in ("python", "grpc_python"))
    run(sys.executable, "-m", "grpc_tools.protoc", f"-I{schemas}", *outputs, "scheduler.proto")
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("scheduler_pb2"), importlib.import_module("scheduler_pb2_grpc")


def test_a_generated_client_gets_the_worked_answers_concurrently_and_through_reloads(generated, tmp_path):
    messages, stubs = generated
    with (
        serving(tmp_path, config(), "--listen-url=127.0.0.1:0", stop=signal.SIGINT) as (ports, log),
        grpc.insecure_channel(f"127.0.0.1:{ports['grpc']}", [("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(20) as pool,
    ):

        def ask(document):
            reply = stubs.ServerProtoStub(channel).SendServer(
                ParseDict(document, messages.ServerRequest()), timeout=30
            )
            return reply.name, reply.error

        answers = pool.map(ask, [request(**task) for task, *_ in CHOICES] * 60)
        assert list(answers) == [(winner, "") for *_, winner in CHOICES] * 60
        assert (ask({}), ask({"kind": "scheduler"})) == (("", "invalid kind"), ("", "invalid nodes"))
        assert ask({"kind": "scheduler", "spec": {"nodes": [{"name": "bare"}]}}) == ("bare", "")
        full, nameless = {"name": "full", "unschedulable": True}, {}
        assert ask(request([full, nameless])) == ("", "invalid nodes: spec.nodes[1] has no name")
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            channel.unary_unary("/scheduler.ServerProto/SendServer")(b"\xff\xff")

        second = nexus(
            "placement", "serve", "-c", tmp_path / "config.yml", "-l", f"127.0.0.1:{ports['grpc']}"
        )
        assert (second.returncode, "Cannot listen on --listen-url" in second.stderr) == (2, True)
        (tmp_path / "config.yml").write_text(yaml.safe_dump(config(score=[{"name": "Nothing"}])))
        eventually(lambda: "spec.score.enabled[0].name" in log.read_text())
        assert ask(request()) == ("n2", "")
        (tmp_path / "config.yml").write_text(yaml.safe_dump(config(score=[])))
        eventually(lambda: ask(request()) == ("", "failed to score"))


def test_the_extender_answers_in_the_form_it_is_asked_in_and_never_as_a_chain(tmp_path):
    nodes = [
        {"metadata": {"name": name, "labels": {name: ""}}, "status": {"allocatable": {"cpu": cpus}}}
        for name, cpus in (("small", "1"), ("large", "4"), ("liked", "1"), ("banned", "1"))
    ]
    pod = {"spec": {"containers": [{"resources": {"requests": {"cpu": "500m"}}}]}}
    document = config(
        filter=[{"name": "NodeResourcesFit"}, FAVOURITE | {"priority": 1}],
        score=[{"name": "NodeResourcesFit", "weight": 1}, FAVOURITE | {"weight": 1}],
    )
    with (
        serving(tmp_path, document, "--extender-url", "http://127.0.0.1:0/nexus/") as (ports, _),
        httpx2.Client(base_url=f"http://127.0.0.1:{ports['extender']}/nexus", trust_env=False) as http,
    ):
        whole = {"Pod": pod, "Nodes": {"items": nodes}, "NodeNames": None}
        filtered = http.post("filter", json=whole).json()
        assert (filtered["Nodes"]["items"], list(filtered["FailedNodes"])) == (nodes[:3], ["banned"])
        assert [each["Score"] for each in http.post("prioritize", json=whole).json()] == [0, 3, 10, 0]
        assert http.post("filter", json={"pod": pod, "nodenames": ["a"]}).json()["NodeNames"] == ["a"]
        assert http.post("prioritize", json={"Pod": pod, "Nodes": {"items": None}}).json() == []
        for body, field in (
            ([], "The body"),
            ({}, "Pod"),
            ({"Pod": pod}, "NodeNames"),
            ({"Pod": {"spec": {"containers": [1]}}}, "Pod"),
            ({"Pod": pod, "Nodes": {"items": [nodes[0], {}]}}, "Nodes.items[1]"),
        ):
            refusal = http.post("filter", json=body)
            assert (refusal.status_code, refusal.json()["Error"].partition(":")[0]) == (400, field)
