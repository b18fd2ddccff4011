from tests.clusters.test_sync import east, forecast, home, proxies, start  # noqa: F401
from tests.support.cluster.namespace import config_map, secret
from tests.support.processes import eventually


def test_a_result_is_not_reused_once_a_config_map_or_secret_that_it_read_is_edited(start, home):  # noqa: F811
    variables = [{"name": "RATE", "valueFrom": {"configMapKeyRef": {"name": "tuning", "key": "rate"}}}]
    manifest = forecast("warehouse", script="echo $RATE $PASSWORD", environmentVariables=variables)
    manifest["spec"]["dispatch"] = {"memoizeSeconds": 600}
    home.apply(config_map("tuning", rate="1"), secret("warehouse", PASSWORD="a"), manifest)
    server = start()
    home.status("forecast", Ready="AlgorithmReady", Synced="Synced")
    eventually(lambda: server.shards()["east"]["state"] == "ready")

    first = server.submit("forecast")
    assert server.result(first) == b"1 a\n"
    assert server.get(server.submit("forecast"))["memoOf"] == first

    home.apply(config_map("tuning", rate="2"))
    second = server.submit("forecast")
    assert server.result(second) == b"2 a\n"

    home.apply(secret("warehouse", PASSWORD="b"))
    assert server.get(server.submit("forecast"))["memoOf"] is None
