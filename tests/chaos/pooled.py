"""The part of the trial that goes through pools of Python runners, on the same fleet and under its faults."""

import hashlib
import json
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress
from random import Random

import psutil

from tests.support.manifests import asking, function
from tests.support.processes import eventually

BATCH = 500
BACKLOG = 20_000
# The line in `executed` is the runners' own record of what ran.
WORK = """
import os, signal, time
from nexus.client import File, current_run

record = os.open("executed", os.O_WRONLY | os.O_APPEND)

def work(number):
    attempt = os.environ["NEXUS_ATTEMPT"]
    os.write(record, f"{os.environ['NEXUS_RUN_ID']} {attempt} {os.getppid()}\\n".encode())
    if number % 100 == 1:
        raise ValueError(number)
    if number % 2000 == 2:
        os.kill(os.getpid(), signal.SIGSEGV)
    if number % 1000 == 3:
        print("slow", number)
        time.sleep(0.5)
    if number % 200 == 4:
        current_run().save_checkpoint(b"%d" % number)
        current_run().report(number=number)
        return {"number": number, "file": File(saved(current_run().load_checkpoint()), "out")}
    return {"number": number}

def saved(content):
    with open(path := f"out-{os.environ['NEXUS_RUN_ID']}", "wb") as file:
        file.write(content)
    return path
"""
QUEUES = ("default", "metered")
TEMPLATE = function(
    "pooled", "work:work", runners={"max": 2, "idleSeconds": 5}, computeResources=asking(1, "1Mi")
)
OUTCOMES = """
    SELECT runs.id, stage, attempt, failure_cause, convert_from(results.body, 'UTF8')
    FROM runs LEFT JOIN results ON run_seq = seq WHERE algorithm = 'pooled' AND runner_of IS NULL
"""
FILES = """
    SELECT runs.id, (reported::json ->> 'number')::int, key FROM runs
    JOIN files ON run_id = runs.id AND files.attempt = runs.attempt JOIN contents USING (sha256)
"""


def prepare(folder):
    (folder / "work.py").write_text(WORK)
    (folder / "executed").touch()


def kill_runner(folder, victims):
    """Return the fault, which adds to `victims` the id of the process that it killed."""

    def find():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.cmdline()[-1:] == ["supervisor"] and process.cwd() == str(folder):
                    yield process

    def fault(random):
        victim = random.choice(eventually(lambda: time.sleep(0.2) or list(find()), 300, "a runner"))
        victims.add(victim.pid)
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))

    return fault


class PooledRuns:
    def __init__(self, fleet, count, seed):
        self.fleet, self.count, self.random = fleet, count, Random(f"{seed} pooled")
        self.accepted = {}  # The run's number, by its id.
        self._executed = fleet.served.with_name("executed")

    def submit(self, calm, has_struck):
        """The last batch waits until every kind of fault has struck. A trickle keeps runners alive."""
        batch = min(BATCH, max(1, self.count // 100))
        for start in range(0, self.count, batch):
            eventually(lambda: calm.is_set() or len(self.accepted) - self.executions < BACKLOG, 900)
            if calm.wait(60 * batch / self.count):
                return
            while start + batch >= self.count and not (has_struck() or calm.wait(2)):
                self._post(len(self.accepted) + self.count, 1)
            self._post(start, min(batch, self.count - start))

    @property
    def executions(self):
        return self._executed.stat().st_size // 45

    def violations(self):
        stored = {row[0]: row[1:] for row in self.fleet.installation.query(OUTCOMES)}
        lines = [line.split() for line in self._executed.read_text().splitlines()]
        by_run = defaultdict(list)
        for run_id, _, runner in lines:
            by_run[run_id].append(int(runner))
        return {
            "pooled runs that were lost, or that nobody was given": sorted(
                stored.keys() ^ self.accepted.keys()
            ),
            "pooled runs that no runner executed": sorted(stored.keys() - by_run.keys()),
            "pooled runs with the wrong outcome": [
                (run_id, *row)
                for run_id, row in stored.items()
                if not _is_right(self.accepted.get(run_id), *row)
            ],
            "pooled runs whose file or report is missing or wrong": sorted(
                {(run_id, number) for run_id, number in self.accepted.items() if number % 200 == 4}
                ^ {
                    (run_id, number)
                    for run_id, number, key in self.fleet.installation.query(FILES)
                    if (self.fleet.servers[0].data / "objects" / key).read_bytes() == b"%d" % number
                }
            ),
            "attempts that were executed twice": [
                each
                for each, count in Counter((run_id, number) for run_id, number, _ in lines).items()
                if count > 1
            ],
            "pooled runs that were executed again although their runner was not killed": [
                run_id for run_id, runners in by_run.items() if set(runners[:-1]) - self.fleet.killed_runners
            ],
            "pools and runners left": self.fleet.installation.query(
                "SELECT id FROM pools UNION SELECT id FROM runners"
            ),
        }

    def _post(self, start, count):
        numbers, queue = range(start, start + count), self.random.choice(QUEUES)
        runs = [{"algorithm": "pooled", "queue": queue, "parameters": {"number": each}} for each in numbers]
        body, key = json.dumps({"runs": runs}).encode(), {"Idempotency-Key": f"pooled {start}"}
        self.accepted |= zip(
            self.fleet.post(self.random, "/api/v1/runs/batch", body, key, 10)["ids"], numbers, strict=True
        )


def _is_right(number, stage, _, cause, result):
    if number is not None and number % 100 == 1:
        return (stage, cause) == ("FAILED", f"ValueError: {number}")
    if number is not None and number % 2000 == 2:
        return stage == "FAILED" and "signal 11" in cause
    expected = {"number": number}
    if number is not None and number % 200 == 4:
        expected["file"] = {"$file": f"sha256:{hashlib.sha256(b'%d' % number).hexdigest()}/out"}
    return stage == "COMPLETED" and json.loads(result) == expected
