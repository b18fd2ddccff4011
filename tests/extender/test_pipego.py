import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import psutil
import pytest
import yaml

from nexus.extender.config import load_chain
from nexus.extender.messages import ServerRequest
from nexus.extender.pipego import decide
from nexus.placement import Node, ShardFacts
from nexus.plugins.fetchers import LocalHost
from nexus.plugins.loading import BadPolicy, load_policy
from nexus.plugins.policy_file import PolicyFile
from tests.extender.stock import CHOICES, FILTERS, NODES, amounts, config, node, request, write_stock
from tests.support.nexus import nexus

SAMPLES = "tests.plugins.samples"


def decision(document, **stages):
    return decide(load_chain(config(**stages)), ServerRequest.model_validate(document))


def answer(document, **stages):
    reply = decision(document, **stages).reply
    return reply.name, reply.error


def test_the_worked_scores():
    (verdicts,) = decision(request(), filter=[]).rounds

    assert [(*each.scores, each.total) for each in verdicts] == [(25, 100, 150), (78, 92, 248), (24, 75, 123)]


@pytest.mark.parametrize(("task", "deciding", "winner"), CHOICES)
def test_the_first_filter_that_passes_a_node_decides(task, deciding, winner):
    found = decision(request(**task))

    assert (FILTERS[len(found.rounds) - 1], found.reply.name, found.reply.error) == (deciding, winner, "")


def test_each_filter_gives_pipegos_reason():
    def reasons(**task):
        return [each[0].rejection[1] for each in decision(request(NODES[:1], **task)).rounds]

    assert reasons(requestedResource=amounts(9000, 512, 9000)) == [
        "node(s) didn't match the requested node name",
        "node(s) didn't match Task's node affinity/selector",
        "node(s) didn't fit the resources: insufficient cpu, insufficient storage",
        "node(s) were unschedulable",
    ]
    assert reasons(requestedResource=None)[2] == "node(s) didn't fit the resources: invalid resource"
    assert answer(request(NODES[:1], requestedResource=None, toleratesUnschedulable=True)) == ("n1", "")


@pytest.mark.parametrize(
    ("document", "stages", "error"),
    [
        (request([]) | {"kind": "Scheduler"}, {}, "invalid kind"),
        ({"kind": "scheduler"}, {}, "invalid nodes"),
        (request(), {"fetch": [{"name": "LocalHost"}, {"name": "MetalFlow"}]}, "failed to fetch"),
        (request(), {"score": []}, "failed to score"),
        (request(), {"filter": [{"name": "NodeName"}]}, "failed to select"),
    ],
)
def test_errors(document, stages, error):
    assert answer(document, **stages) == ("", error)


def test_a_task_that_asks_for_nothing_is_scored_as_asking_for_a_little():
    nodes = [node("a", (1000, 400 << 20, 100), (0, 0, 0))]

    assert (
        decision(request(nodes, requestedResource={}), filter=[]).rounds[0][0].scores[0]
        == (90 + 50 + 100) // 3
    )


def test_ties_are_broken_at_random_and_a_scorer_without_weight_counts_for_nothing():
    chain = load_chain(config(filter=[], score=[{"name": "NodeResourcesFit"}]))

    assert {decide(chain, ServerRequest.model_validate(request())).reply.name for _ in range(200)} == {
        "n1",
        "n2",
        "n3",
    }


def test_a_python_plugin_takes_part_but_not_with_a_score_out_of_range_or_a_failure():
    def favouring(score):
        return [
            {"name": "NodeResourcesFit", "weight": 1},
            {"name": f"{SAMPLES}:Favourite", "weight": 1, "args": {"score": score, "label": "ssd"}},
        ]

    assert answer(request(), filter=[], score=favouring(100))[0] == "n1"
    assert answer(request(), filter=[], score=favouring(101))[0] == "n2"
    failing = [{"name": f"{SAMPLES}:Raises"}, {"name": "NodeName", "priority": 1}]
    assert answer(request(nodeName="n3"), filter=failing)[0] == "n3"


def test_a_plugin_that_is_in_time_is_never_rationed():
    chain = load_chain(config(filter=[{"name": f"{SAMPLES}:Dawdles", "timeoutSeconds": 0.29}]))
    asked = ServerRequest.model_validate(request())

    with ThreadPoolExecutor(4) as pool:
        decisions = list(pool.map(lambda _: decide(chain, asked), range(100)))

    assert not any("often takes" in each.rounds[0][0].rejection[1] for each in decisions)
    assert any(each.rounds[0][0].rejection[1] == "no" for each in decisions)


def test_with_a_placement_file_all_filters_hold_and_the_dispatcher_takes_no_chain(tmp_path):
    replies = [
        decide(load_policy({}), ServerRequest.model_validate(request(**task))).reply for task, *_ in CHOICES
    ]

    assert [each.name for each in replies] == ["", "", "", "n2", ""]
    assert "spec: is not a known field" in "".join(PolicyFile(write_stock(tmp_path)[0]).problems)


def test_localhost_gives_every_node_this_machines_figures():
    (facts,) = LocalHost().fetch(ShardFacts("a"), [Node("a")])
    (verdicts,) = decision(request(), fetch=[{"name": "LocalHost"}], filter=[]).rounds

    assert facts["allocatable"]["cpu"] == psutil.cpu_count() * 1000
    assert 0 < facts["requested"]["memory"] < facts["allocatable"]["memory"] == psutil.virtual_memory().total
    assert len({each.total for each in verdicts}) == 1


def test_the_inventory_replaces_a_nodes_figures_unless_it_fails_or_has_none():
    stock = {
        "a&b": amounts(9000, 9000, 9000),
        "empty": amounts(0, 0, 0),
        "slow": amounts(9000, 9000, 9000),
        "odd": 1,
    }

    class Inventory(BaseHTTPRequestHandler):
        def do_GET(self):
            (host,) = parse_qs(urlsplit(self.path).query)["address"]
            if host == "slow":
                return time.sleep(1.5)
            self.send_response(200 if host in stock else 404)
            self.end_headers()
            return self.wfile.write(json.dumps({"allocatableResource": stock.get(host)}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Inventory) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        fetch = [
            {"name": "MetalFlow", "args": {"url": f"http://127.0.0.1:{server.server_port}/", "timeout": 1}}
        ]
        nodes = [node(host, (1024, 2048, 4096), (512, 1024, 2048)) for host in (*stock, "unknown")]
        (verdicts,) = decision(request(nodes), fetch=fetch, filter=[]).rounds
        server.shutdown()

    assert [each.total for each in verdicts] == [2 * 93 + 96, 150, 150, 150, 150]


@pytest.mark.parametrize(
    ("stages", "field", "words"),
    [
        ({"filter": [{"name": "NodeNames"}]}, "spec.filter.enabled[0].name", ", ".join(FILTERS)),
        ({"fetch": [{"name": "Other"}]}, "spec.fetch.enabled[0].name", "LocalHost, MetalFlow"),
        ({"score": [{"name": "fgd"}]}, "spec.score.enabled[0].args.workload", "is required"),
        ({"score": [{"name": "bestfit"}] * 2}, "spec.score", "bestfit is there twice"),
        ({"score": [{"name": "bestfit", "weight": "high"}]}, "spec.score.enabled[0].weight", "integer"),
        (
            {"fetch": [{"name": "MetalFlow", "args": {"url": "ftp://a"}}]},
            "spec.fetch.enabled[0].args.url",
            "http://",
        ),
    ],
)
def test_a_bad_config_is_reported_by_field(stages, field, words):
    with pytest.raises(BadPolicy) as refusal:
        load_chain(config(**stages))

    assert words in dict(refusal.value.faults)[field]


def test_the_command_answers_one_request_or_names_what_is_wrong(tmp_path):
    path, file = write_stock(tmp_path)

    def place(text, *flags):
        return nexus("place", "--config-file", path, "-", *flags, input=text)

    assert json.loads(nexus("place", "-c", path, file).stdout) == {"name": "n2", "error": ""}
    assert json.loads(place("\ufeff{}").stdout) == {"name": "", "error": "invalid kind"}
    explained = place(json.dumps(request(requestedResource=amounts("256", "512", "1024"))), "--explain")
    assert ["n2", "248", "78", "92"] in [line.split() for line in explained.stderr.splitlines()]
    assert (
        "spec.nodes[0].allocatableResource.memory"
        in place(json.dumps(request([node("a", (1, "4Gi", 1), (0, 0, 0))]))).stderr
    )
    assert "line 2" in place('{"kind":\n scheduler}').stderr
    path.write_text(yaml.safe_dump(config()) + "  score: {}\n")
    assert (place("{}").returncode, "'score' is given twice" in place("{}").stderr) == (2, True)
