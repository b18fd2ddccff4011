"""The logs of pods on a real node, whose kubelet rotates them at 10 MiB."""

import signal

from tests.support.manifests import template
from tests.support.processes import eventually

PADDING = "x" * 90
# About 17 MB at once, then a line every 0.1 s for longer than the kubelet takes to rotate the file.
CHATTY = (
    f"echo first; sleep 3; seq 150000 | sed 's/$/ {PADDING}/'; "
    "for n in $(seq 120); do echo late $n; sleep 0.1; done; printf last"
)
CHATTY_LINES = [
    "first",
    *(f"{n} {PADDING}" for n in range(1, 150_001)),
    *(f"late {n}" for n in range(1, 121)),
    "last",
]


def eastern(name, script, **options):
    return template(name, script, workgroup="east-pool", **options)


def test_whole_logs_are_kept_through_a_rotation_a_retry_an_eviction_and_a_cancel(start_fleet, cluster):
    cluster.apply(
        eastern("chatty", CHATTY),
        eastern(
            "long-lines", "for n in 1 2 3; do head -c 700000 /dev/zero | tr '\\0' $n; echo; done; printf end"
        ),
        eastern("twice", 'echo "$HOSTNAME $PYTHONUNBUFFERED $NEXUS_TOKEN"; printf oops; exit 1', retries=1),
        eastern("evicted", "trap 'echo bye; exit 1' TERM; echo hello; sleep 600 & wait"),
    )
    server = start_fleet("--keep-jobs-seconds", 0)
    chatty, long_lines, twice, evicted = map(server.submit, ("chatty", "long-lines", "twice", "evicted"))
    eventually(lambda: server.logs(evicted) == "hello\n")
    cluster.evict(cluster.pods(evicted)[0]["metadata"]["name"])

    followed = server.cli("logs", "-f", chatty).stdout

    assert followed.split("\n") == CHATTY_LINES
    assert server.logs(chatty) == followed
    assert server.logs(long_lines) == "".join(digit * 700_000 + "\n" for digit in "123") + "end"
    server.finished(twice)
    first, oops, second, oops_again = server.logs(twice).split("\n")
    assert (first != second, oops, oops_again) == (True, "oops", "oops")
    assert {line.partition(" ")[2] for line in (first, second)} == {"1 [redacted]"}
    eventually(lambda: server.logs(evicted) == "hello\nbye\nhello\n")
    server.cancel(evicted)
    assert server.cli("logs", "-f", evicted).stdout in ("hello\nbye\nhello\n", "hello\nbye\nhello\nbye\n")


def test_a_new_server_goes_on_without_repeats_and_marks_what_was_rotated_or_deleted_meanwhile(
    start_fleet, cluster
):
    wait = "until [ -e /tmp/go ]; do sleep 0.1; done"
    cluster.apply(
        eastern("steady", f"seq 3; {wait}; seq 4 6"),
        eastern(
            "rotated",
            f"echo first; {wait}; seq 150000 | sed 's/$/ {PADDING}/'; rm /tmp/go; {wait}; echo last",
        ),
        eastern("deleted", f"echo first; {wait}"),
    )
    server = start_fleet()
    steady, rotated, deleted = runs = [server.submit(name) for name in ("steady", "rotated", "deleted")]
    eventually(lambda: all(server.logs(run_id) for run_id in runs))
    server.stop(signal.SIGKILL)

    for run_id in (steady, rotated):
        cluster.kubectl("exec", f"job/{run_id}", "--", "touch", "/tmp/go")
    cluster.kubectl("delete", "pod", cluster.pods(deleted)[0]["metadata"]["name"], "--force")
    eventually(lambda: not cluster.kubectl("logs", f"job/{rotated}", "--limit-bytes=5").startswith("first"))
    server.start()
    eventually(
        lambda: cluster.kubectl("exec", f"job/{rotated}", "--", "sh", "-c", "[ -e /tmp/go ] || echo gone")
    )
    cluster.kubectl("exec", f"job/{rotated}", "--", "touch", "/tmp/go")

    assert server.cli("logs", "-f", steady).stdout == "1\n2\n3\n4\n5\n6\n"
    first, gap, *_, last = server.cli("logs", "-f", rotated).stdout.splitlines()
    assert (first, last) == ("first", "last")
    assert gap.startswith("[nexus: Lines may be missing here: the node rotated the log")
    eventually(lambda: "was gone before its last read" in server.logs(deleted))


def test_a_pod_that_writes_without_end_keeps_its_start_and_end_and_can_be_cancelled(start_fleet, cluster):
    cluster.apply(
        eastern("endless", f"echo first; sleep 2; while :; do seq 2000 | sed 's/$/ {PADDING}/'; done")
    )
    server = start_fleet("--max-log-size", "256KiB")
    run_id = server.submit("endless")
    eventually(lambda: "left out" in server.logs(run_id))

    server.cancel(run_id)

    eventually(lambda: not cluster.pods(run_id))
    server.cli("logs", "-f", run_id)
    log = server.logs(run_id)
    assert log.startswith(f"first\n1 {PADDING}\n")
    assert PADDING in log.partition("left out")[2]
    assert len(log) < 257 << 10
