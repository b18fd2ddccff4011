import getpass
import json

from nexus.client import Client
from tests.support.manifests import queue, template, write_manifests
from tests.support.nexus import bearer, nexus
from tests.support.processes import eventually


def changes(server, **query):
    items = server.http.get("/api/v1/changes", params=query).json()["items"]
    return [
        (
            each["by"],
            each["action"],
            {field["field"]: (field["old"], field["new"]) for field in each["fields"]},
        )
        for each in reversed(items)
    ]


def test_each_version_of_a_manifest_is_recorded_once_even_if_it_was_made_while_no_server_ran(start_server):
    server = start_server(queue("research", quota={"cpu": "8"}))
    owner = f"file:{getpass.getuser()}"

    def await_changes(count):
        return eventually(lambda: len(found := changes(server, name="research")) >= count and found)

    await_changes(1)
    write_manifests(server.templates, queue("research", quota={"cpu": "80"}, weight=2))
    await_changes(2)
    server.stop()
    write_manifests(server.templates, queue("research", quota={"cpu": "80"}, weight=3))
    server.start()
    await_changes(3)
    write_manifests(server.templates, queue("research", weight="heavy"))
    await_changes(4)
    server.stop(), server.start()
    write_manifests(server.templates, template("mark"))
    eventually(server.template_names)
    (server.templates / "research.Queue.yaml").unlink()

    created, raised, offline, broken, deleted = await_changes(5)
    assert created == (owner, "create", {"quota.cpu": (None, "8")})
    assert raised == (owner, "edit", {"quota.cpu": ("8", "80"), "weight": (None, 2)})
    assert offline == (owner, "edit", {"weight": (2, 3)})
    assert (list(broken[2]), deleted[1], deleted[2]["weight"]) == (["problems"], "delete", (3, None))
    assert (
        "    quota.cpu: 8 -> 80\n" in server.cli("changes", "--kind", "queue", "--token", server.token).stdout
    )


def test_two_servers_record_one_edit_once(scaled):
    servers = [scaled.server() for _ in range(2)]

    for weight in (2, 3):
        write_manifests(scaled.templates, queue("research", weight=weight), template(f"mark-{weight}"))
        eventually(lambda weight=weight: all(f"mark-{weight}" in each.template_names() for each in servers))

    assert [fields for *_, fields in changes(servers[0], name="research")] == [
        {"weight": (None, 2)},
        {"weight": (2, 3)},
    ]


def test_what_an_operator_does_is_recorded_and_what_a_submitter_does_to_its_own_runs_is_not(start_server):
    server = start_server(template("hold", "exec sleep 600"))
    member = server.new_token("member")

    def do(command, token=server.token):
        done = server.cli(*command.split(), "--token", token)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    for command in ("pause default", "pause default", "cordon local", "drain local", "uncordon local"):
        do(command)
    first, second = (do("submit hold", member) for _ in range(2))
    do(f"priority {first} 1", member), do(f"cancel {first}", member)
    for command in ("priority ID 7", "cancel ID", "delete ID"):
        do(command.replace("ID", second))
    do(f"retry {first}"), do("resume default")

    made = changes(server, by="token:admin")
    assert [
        action for _, action, _ in made
    ] == "pause cordon drain uncordon edit cancel delete retry resume".split()  # noqa: SIM905
    assert (made[0][2], made[4][2]["priority"]) == ({"paused": (False, True)}, (0, 7))
    assert (changes(server, by="member"), changes(server, by="admin")) == ([], made)
    assert server.http.get("/api/v1/changes?kind=queues").status_code == 400
    assert server.http.get("/api/v1/changes", headers=bearer(member)).status_code == 403
    with Client(server.url, server.token) as client:
        assert [each.name for each in client.changes(kind="run", limit=2)] == [first, second]
    page = server.http.get("/api/v1/changes", params={"by": "token:admin", "limit": 8}).json()
    assert changes(server, by="token:admin", cursor=page["nextCursor"]) == made[:1]


def test_a_token_shows_its_creator_and_its_last_use(start_server, database_url):
    server = start_server()
    token = server.new_token("member", "--queue", "default")

    def command(*words):
        return nexus("token", *words, "--data", server.data, "--database-url", database_url).stdout

    def listed():
        return next(each for each in json.loads(command("list", "--json")) if each["name"] == "member")

    assert (listed()["lastUsedAt"], listed()["createdBy"].partition("@")[0]) == (
        None,
        f"user:{getpass.getuser()}",
    )
    server.http.get("/api/v1/runs", headers=bearer(token)).raise_for_status()
    eventually(lambda: listed()["lastUsedAt"])
    command("revoke", "member")

    created, revoked = changes(server, kind="token", name="member")
    assert (created[:2], revoked[2]["state"]) == ((listed()["createdBy"], "create"), ("active", "revoked"))
    assert token.rpartition(".")[2] not in server.http.get("/api/v1/changes").text
