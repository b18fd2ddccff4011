import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prometheus_client import REGISTRY

from nexus.errors import SetupError
from nexus.placement import ShardFacts
from nexus.placement.engine import Engine
from nexus.plugins.loading import BadPolicy, load_policy
from nexus.plugins.policy_file import PolicyFile
from tests.plugins import samples
from tests.support.snapshots import GPU, demand, node

NODES = [node("roomy", cpus=64), node("tight", cpus=2), node("full", cpus=2, others=2)]


def sample(name, **args):
    return {"name": f"{samples.__name__}:{name}", "args": args}


def engine_for(document):
    engine = Engine(load_policy(document))
    engine.show(ShardFacts("s"), NODES, (), 0)
    return engine


def score_shards(document, wanted=None):
    return engine_for(document).score_shards(wanted or demand(), ["s"])[0]


def skips(name, cause):
    return REGISTRY.get_sample_value("nexus_plugin_skips_total", {"plugin": name, "cause": cause}) or 0


def test_a_fetchers_facts_reach_a_filter():
    zones = sample("Zones", zones={"roomy": "a", "tight": "b", "full": "b"})

    found = score_shards({"fetchers": [zones], "filters": [sample("InZone", zone="b")]})

    assert found.best == "tight"
    assert (f"{samples.__name__}:InZone", "not in b", 1) in found.rejections


@pytest.mark.parametrize("name", ["MostAllocated", "nexus.placement.scorers:MostAllocated"])
def test_our_own_scorers_are_named_as_any_other_is(name):
    assert (score_shards({}).best, score_shards({"scorers": [{"name": name}]}).best) == ("roomy", "tight")


def test_weights_decide_between_scorers():
    def best(weight):
        scorers = [{"name": "LeastAllocated", "weight": weight}, sample("Answers", answer=[0, 60])]
        return score_shards({"scorers": scorers}).best

    assert (best(1), best(2)) == ("tight", "roomy")


@pytest.mark.parametrize(
    ("section", "plugin", "cause"),
    [
        *((section, sample("Raises"), "raised") for section in ("fetchers", "filters", "scorers")),
        ("filters", sample("Answers", answer=[True, True]), "invalid"),
        ("filters", sample("Answers", answer=["no"]), "invalid"),
        ("scorers", sample("Answers", answer=[0, float("nan")]), "invalid"),
        ("scorers", sample("Answers", answer=[0, 101]), "invalid"),
        ("scorers", sample("Answers", answer=7), "invalid"),
        ("fetchers", sample("Answers", answer=[1, 2, 3]), "invalid"),
    ],
)
def test_a_plugin_that_fails_is_skipped_and_counted(section, plugin, cause):
    before = skips(plugin["name"], cause)

    assert score_shards({section: [plugin]}).best == "roomy"
    assert skips(plugin["name"], cause) == before + 1


def test_a_plugin_that_hangs_is_waited_for_once():
    hangs = sample("Hangs") | {"timeoutSeconds": 0.05}
    engine = engine_for({"scorers": [hangs, {"name": "MostAllocated"}]})

    try:
        found = [engine.score_shards(demand(memory=0, algorithm=str(index)), ["s"])[0] for index in range(5)]
    finally:
        samples.Hangs.release.set()

    assert {(each.best, each.skipped) for each in found} == {("tight", (hangs["name"],))}
    assert (samples.Hangs.calls, skips(hangs["name"], "slow")) == (1, 5)


def test_a_plugin_that_is_always_only_just_in_time_is_skipped_too():
    engine = engine_for({"filters": [sample("Dawdles") | {"timeoutSeconds": 0.1}]})

    found = [engine.score_shards(demand(algorithm=str(index)), ["s"])[0] for index in range(40)]

    assert found[-1].skipped or found[-2].skipped


def test_a_filter_that_must_not_be_ignored_stops_runs_while_it_fails():
    found = score_shards({"filters": [sample("Raises") | {"ignorable": False}]})

    assert (found.best, "no luck" in found.rejections[0][1]) == (None, True)


def test_no_plugin_can_make_an_unfit_node_fit():
    engine = engine_for({"fetchers": [sample("Forges")], "filters": [sample("Forges")]})
    fits, too_large = demand(2), demand(65)

    assert [engine.score_shards(each, ["s"])[0].best for each in (fits, too_large)] == ["roomy", None]
    assert (fits, NODES[0].allocatable["cpu"]) == (demand(2), 64_000)


@pytest.mark.parametrize(
    ("document", "field", "words"),
    [
        ({"scorers": [{"name": "MostAlocated"}]}, "scorers[0].name", "Did you mean 'MostAllocated'"),
        ({"scorers": [{"name": "Balanced", "weight": 0}]}, "scorers[0].weight", "greater than or equal to 1"),
        ({"scorers": [{"name": "Balanced", "args": {"x": 1}}]}, "scorers[0].args", "'x'"),
        (
            {"scorers": [{"name": "ShardPreference", "args": {"shards": {"a": 101}}}]},
            "scorers[0].args",
            "0 to 100",
        ),
        ({"filters": [{"name": "Balanced"}]}, "filters[0].name", "no method `filter`"),
        ({"filters": [{"name": "NodeName"}]}, "filters[0].name", "always applies"),
        ({"fetchers": [{"name": "no.such:Thing"}]}, "fetchers[0].name", "cannot import"),
        (
            {"scorers": [{"name": "Balanced", "args": {"resources": {"CPU": 1}}}]},
            "scorers[0].args",
            "not a resource",
        ),
        (
            {"extenders": [{"urlPrefix": "http://a", "httpTimeout": 5}]},
            "extenders[0].httpTimeout",
            "such as 45s",
        ),
        ({"scorer": []}, "scorer", "not a known field"),
        ({"extenders": [{"urlPrefix": "http://127.0.0.1"}]}, "extenders[0].filterVerb", "prioritizeVerb"),
        ({"extenders": [{"urlPrefix": "ftp://a", "filterVerb": "f"}]}, "extenders[0].urlPrefix", "http"),
    ],
)
def test_a_mistake_is_reported_by_field(document, field, words):
    with pytest.raises(BadPolicy) as bad:
        load_policy(document)

    assert [(each, words in reason) for each, reason in bad.value.faults] == [(field, True)]


@pytest.mark.parametrize(
    "mistake", ["scorers: [{name: Nope}]", "scorers: [", "autoscaled: []\nautoscaled: []", "# Nothing.", None]
)
def test_the_last_good_policy_stays_in_force(tmp_path, mistake):
    (path := tmp_path / "placement.yaml").write_text("autoscaled: [a]")
    file = PolicyFile(path)

    path.write_text(mistake) if mistake else path.unlink()
    file.refresh()
    assert (file.policy.autoscaled, len(file.problems)) == ({"a"}, 1)
    with pytest.raises(SetupError, match="--placement"):
        file.require_good()

    path.write_text("autoscaled: [b]\nfilters:")
    file.refresh()
    assert (file.policy.autoscaled, file.problems) == ({"b"}, [])


@pytest.fixture
def extender():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.questions.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if self.path in server.answers else 500)
            self.end_headers()
            self.wfile.write(json.dumps(server.answers.get(self.path)).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.questions, server.answers = [], {}
        server.score_shards = lambda **fields: score_shards(
            {"extenders": [{"urlPrefix": f"http://127.0.0.1:{server.server_port}/x/", **fields}]}
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_an_extender_sees_the_nodes_that_fit_and_can_bring_back_no_other(extender):
    kept = [{"metadata": {"name": name}} for name in ("tight", "full")]
    extender.answers["/x/filter"] = {
        "Nodes": {"items": kept},
        "FailedNodes": {"roomy": "too far"},
        "Error": "",
    }

    found = extender.score_shards(filterVerb="filter")

    (question,) = extender.questions
    assert [each["metadata"]["name"] for each in question["Nodes"]["items"]] == ["roomy", "tight"]
    assert question["Nodes"]["items"][1]["status"]["allocatable"]["cpu"] == "2"
    assert question["Pod"]["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "1"}
    assert (found.best, {reason for _, reason, _ in found.rejections}) == (
        "tight",
        {"too far", "Insufficient cpu"},
    )


def test_an_extender_with_a_cache_gets_names_and_its_points_count_tenfold(extender):
    extender.answers["/x/f"] = {"nodenames": ["roomy", "tight"], "failedNodes": None}
    extender.answers["/x/p"] = [{"host": "tight", "score": 7}]

    found = extender.score_shards(filterVerb="f", prioritizeVerb="p", nodeCacheCapable=True, weight=2)

    assert [(each["Nodes"], each["NodeNames"]) for each in extender.questions] == [
        (None, ["roomy", "tight"])
    ] * 2
    assert (found.best, found.scores[-1], found.total) == ("tight", 70, 300 + 50 + 100 + 140)


@pytest.mark.parametrize("answers", [{}, {"/x/f": {"Error": "broken"}}, {"/x/f": ["nonsense"]}])
def test_a_failing_extender_is_skipped_unless_it_must_not_be(extender, answers):
    extender.answers = answers

    assert [extender.score_shards(filterVerb="f", ignorable=each).best for each in (True, False)] == [
        "roomy",
        None,
    ]


def test_an_extender_is_not_asked_about_runs_without_its_resources(extender):
    assert extender.score_shards(filterVerb="f", ignorable=False, managedResources=[{"name": GPU}]).best
    assert extender.questions == []
