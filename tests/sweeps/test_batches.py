import pytest


def post(server, runs, headers=None, **fields):
    return server.http.post("/api/v1/runs/batch", json={"runs": runs, **fields}, headers=headers)


def test_a_full_batch_is_stored_in_order_and_one_more_is_refused(server, tag):
    runs = [
        {"algorithm": "square", "parameters": {"n": n}, "dryRun": True, "tag": tag} for n in range(10_000)
    ]

    ids, too_many = post(server, runs).json()["ids"], post(server, [*runs, runs[0]])

    assert [server.get(ids[n])["parameters"] for n in (0, 4321, 9999)] == [{"n": 0}, {"n": 4321}, {"n": 9999}]
    assert (
        len(set(ids))
        == len(server.http.get("/api/v1/results", params={"tag": tag}).text.splitlines())
        == 10_000
    )
    assert (too_many.status_code, "10000" in too_many.text) == (400, True)


def test_any_bad_run_refuses_all_and_each_is_named_by_index(server, tag):
    good = {"algorithm": "echo", "tag": tag, "parameters": {"large": "x" * 50_000}}
    objects = set(server.data.glob("objects/*"))
    bad = {
        1: ({"algorithm": "square", "parameters": {"n": -1}}, "`n`: -1 is less than the minimum of 0"),
        2: ({"algorithm": "ecko"}, "Did you mean 'echo'"),
        3: ({"algorithm": "echo", "priority": "high"}, "$.priority"),
        4: ({"algorithm": "echo", "tag": "\0"}, "NUL"),
        5: ({"algorithm": "echo", "after": ["nothing"]}, "no run nothing"),
        6: ({"algorithm": "echo", "webhook": "http://127.0.0.1:1/"}, "--webhook-prefixes"),
        7: ({"algorithm": "echo", "notBefore": "2027-01-01T00:00:00"}, "timezone"),
    }

    response = post(server, [good, *(run for run, _ in bad.values()), good])

    errors = {each["index"]: each["detail"] for each in response.json()["errors"]}
    assert (response.status_code, errors.keys()) == (400, bad.keys())
    assert [errors[index] for index, (_, words) in bad.items() if words not in errors[index]] == []
    assert (server.runs(tag=tag), set(server.data.glob("objects/*"))) == ([], objects)


def test_a_refusal_inside_the_commit_takes_back_the_rest(server, tag):
    parent = server.submit("hold")
    server.cancel(parent)

    response = post(server, [{"algorithm": "silent", "tag": tag}, {"algorithm": "silent", "parent": parent}])

    assert ([each["index"] for each in response.json()["errors"]], server.runs(tag=tag)) == ([1], [])


def test_a_key_makes_a_batch_safe_to_repeat(server, tag):
    runs, key = [{"algorithm": "silent", "tag": tag, "dryRun": True}] * 3, {"Idempotency-Key": tag}

    first, again, other = post(server, runs, key), post(server, runs, key), post(server, runs[:2], key)

    assert (first.json(), other.status_code, len(server.runs(tag=tag))) == (again.json(), 409, 3)


def test_a_sweep_keeps_the_rows_that_it_has(server):
    sweep, (first,) = server.sweep("square", [{"n": 1}], rows=3)
    runs = [{"algorithm": "square", "parameters": {"n": n}} for n in (1, 2)]

    resumed, clash = post(server, runs, sweep=sweep), post(server, runs, sweep=sweep, firstRow=2)

    assert [(each == first, server.get(each)["row"]) for each in resumed.json()["ids"]] == [
        (True, 1),
        (False, 2),
    ]
    assert "Row 2 has other parameters" in clash.text
    summary = server.http.get(f"/api/v1/sweeps/{sweep}").json()
    assert (summary["rows"], summary["submitted"]) == (3, 2)


def test_cancel_and_retry_page_through_a_filter_and_take_nothing_else(server, tag):
    blocker, bystander = server.submit("hold"), server.submit("hold")
    runs = [{"algorithm": "silent", "tag": tag, "after": [blocker]}] * 1100
    ids = post(server, runs).json()["ids"]

    assert server.cli("cancel", "--tag", tag).stdout == "Runs cancelled: 1,100.\n"
    retries = server.cli("retry", "--tag", tag).stdout.split()

    assert (len(set(retries) - set(ids)), server.get(retries[0])["retryOf"]) == (1100, ids[0])
    assert [run["id"] for run in server.runs(tag=tag, latest=True)] == retries[::-1]
    assert server.get(retries[-1])["reason"] == f"Waiting for run {blocker} to succeed."
    assert server.cli("retry", ids[0]).stdout.split() == retries[:1]
    assert not server.get(bystander)["finished"]
    assert server.cli("cancel", blocker, bystander).stdout == "Runs cancelled: 2.\n"
    assert server.finished(retries[-1])["error"]["kind"] == "dependency"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["cancel"], "Give either ids"),
        (["cancel", "--tag", "", "--algorithm", "hold"], "empty"),
        (["retry", "--sweep", "absent"], "no sweep absent"),
        (["submit", "echo", "--after", ""], "is empty"),
        (["retry", "absent"], "no run absent"),
        (["results", "--tag", "absent"], "No run has the tag"),
    ],
)
def test_a_selection_that_cannot_be_meant_is_refused(server, arguments, cause):
    done = server.cli(*arguments)

    assert (done.returncode, cause in done.stderr) == (2, True)


def test_a_batch_counts_in_full_against_the_rate_limit(start_server):
    server = start_server("--rate-limit", 1, "--rate-burst", 5)

    accepted, refused = (post(server, [{"algorithm": "silent", "dryRun": True}] * 100) for _ in range(2))

    assert (accepted.status_code, refused.status_code) == (202, 429)
    assert int(refused.headers["retry-after"]) > 60


@pytest.mark.parametrize(
    ("body", "content_type", "exported"),
    [
        (b'{"a": NaN,\n "b": 1.10}', "application/json", '"result":{"a":"NaN","b":1.10}}'),
        (f'["a NaN", -Infinity, {2**70}]', "", f'"result":["a NaN","-Infinity",{2**70}]}}'),
        ('{"å": 1}'.encode("utf-16"), "application/json", '"result":{"å":1}}'),
        ('{"å": 1}'.encode("utf-8-sig"), "text/json", '"result":{"å":1}}'),
        ("å".encode("latin-1"), "text/plain; charset=ISO-8859-1", '"result":"å"}'),
        (b'{"a": 1}\r\n{"a": 2}\r\n', "", '"result":[{"a":1},{"a":2}]}'),
        (b'{"a": 1}\n', "application/x-ndjson", '"result":[{"a":1}]}'),
        (b"007", "", '"result":"007"}'),
        (b"7", "text/plain", '"result":"7"}'),
        (b"\xff", "", '"result":null,"resultUri":"http'),
    ],
)
def test_any_result_has_its_place_in_an_export(server, body, content_type, exported):
    sweep, (run_id,) = server.sweep("hold", [{}])

    server.http.put(
        server.variables_of(run_id)["NEXUS_RESULT_URL"], content=body, headers={"Content-Type": content_type}
    )

    assert exported in server.http.get("/api/v1/results", params={"sweep": sweep}).text
