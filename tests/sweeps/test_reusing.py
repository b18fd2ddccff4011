"""Whoever is given an earlier run's result is told so."""

import json

from nexus.client import Client


def test_a_reuse_is_said_by_the_commands_the_export_and_the_client(server, tag):
    with Client(server.url) as nexus:
        first = nexus.submit("unique", {"a": tag}).wait()
        second = nexus.submit("unique", {"a": tag}).wait()
    rows = f'{{"a": "{tag}"}}\n{{"b": "{tag}"}}'

    one = server.cli("submit", "unique", "-p", f"a={tag}", "--wait")
    many = server.cli("submit", "unique", "--each", "-", "--wait", input=rows)

    assert (first.memo_of, second.memo_of) == (None, first.id)
    assert f"It reused the result of run {first.id}." in one.stderr
    assert f"Reuses     the result of run {first.id}" in server.cli("get", second.id).stdout
    assert "Rows that reused an earlier result: 1." in many.stderr
    assert [json.loads(line).get("memoOf") for line in many.stdout.splitlines()] == [first.id, None]
