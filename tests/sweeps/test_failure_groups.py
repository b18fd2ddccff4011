"""The cause that is shown for a group of failed rows is true of every row under it."""

import re

import pytest

from nexus.runs.text.failure_groups import shared_causes
from tests.support.manifests import write_manifests
from tests.support.processes import eventually
from tests.sweeps.conftest import quick


def test_rows_that_fail_with_different_numbers_are_not_shown_under_one_of_them(server):
    failing = quick("fetch", "sys.exit(f\"HTTP {parameters['status']}\")", fatal=[1])
    write_manifests(server.folder / "templates", failing)
    eventually(lambda: "fetch" in server.template_names())
    sweep, run_ids = server.sweep("fetch", [{"status": status} for status in (404, 500, 500, 401)])
    for run_id in run_ids:
        server.finished(run_id)

    groups = server.http.get(f"/api/v1/sweeps/{sweep}/failures").json()

    assert [(group["cause"], [each["row"] for each in group["examples"]]) for group in groups] == [
        ("HTTP 500", [2, 3]), ("HTTP 404", [1]), ("HTTP 401", [4]),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("causes", "shown"),
    [
        (
            [f"HTTP {404 if item % 9 else 500} for item {item} after 3 tries." for item in range(100)],
            {"HTTP 404 for item … after 3 tries.", "HTTP 500 for item … after 3 tries."},
        ),
        ([f"Run {n:08x}-aaaa-4bbb-8ccc-dddddddddddd lost {n}.5e-3" for n in range(9)], {"Run … lost …"}),
        ([f"No object at 0x7f{n:x}" for n in range(16)], {"No object at …"}),
        (["Column # is empty", "Column 4 is empty"], {"Column # is empty", "Column 4 is empty"}),
    ],
)
def test_many_causes_read_as_a_few_that_leave_out_only_what_differs(causes, shown):
    shared = shared_causes(causes)

    assert set(shared.values()) == shown
    assert all(re.fullmatch(re.escape(shared[cause]).replace("…", r"\S+"), cause) for cause in causes)
