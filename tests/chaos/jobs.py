"""The part of the trial whose runs get a Job each."""

import json
import math
from collections import Counter, defaultdict
from random import Random

from tests.support.manifests import asking, queue, template
from tests.support.nexus import bearer

CURL = "curl -fsS --max-time 30 --retry 200 --retry-delay 1 --retry-connrefused"
# Any failure but a refusal is tried again. The line in `served` is the shards' own record of what ran.
FETCH = f"""call() {{ until {CURL} "$@"; do [ $? = 22 ] && exit 99; sleep 1; done; }}
payload=$(call "$NEXUS_PAYLOAD_URL") || exit 99
echo "$NEXUS_RUN_ID $NEXUS_ATTEMPT $JOB_UID $NAMESPACE" >> served
"""
REPORT = 'call -X PUT --data-binary "$payload" "$NEXUS_RESULT_URL"'
ENDINGS = {
    "report": REPORT,
    "silent": "exit 0",
    "fatal": "exit 3",
    "linger": "trap 'exit 0' TERM; sleep 3600 & wait",  # An eviction must not complete it.
    "yielding": f"[ $NEXUS_ATTEMPT -gt 2 ] || {{ trap 'exit 0' TERM; sleep 8 & wait; }}; {REPORT}",
    "gang": f"case $NEXUS_ATTEMPT.$RANK in 1.1) exit 1;; 1.0 | *.1) exit 0;; esac; {REPORT}",
    "clumsy": f"{REPORT}; exit 1",  # It has retries left.
}
RELAUNCHED = ("report", "linger")  # The others wait for a shard that is lost.
RESTARTED = ("yielding", "gang")
RETRIES = {"clumsy": 2, "gang": 20}
DISPATCH = {"yielding": {"preemptible": True, "priority": -1}, "gang": {"replicas": 2}}
CONTESTING = ("yielding", "clumsy")  # In their small queue, runs of the second kind preempt the first.
GRACE_SECONDS = 12
MAX_RUNNING = {"counted": 6, "metered": 5}  # The second by its quota, at one CPU for each run.
TEAM_QUEUE, TEAM_NAMESPACE = "counted", "team"  # Its runs are submitted with a token that is limited to it.
FIELDS = {
    "JOB_UID": "metadata.labels['batch.kubernetes.io/controller-uid']",
    "NAMESPACE": "metadata.namespace",
}
ENVIRONMENT = {
    "environmentVariables": [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in FIELDS.items()
    ]
}
MANIFESTS = [
    *(
        template(
            name,
            FETCH + end,
            fatal=[3],
            retries=RETRIES.get(name, 0),
            runtimeEnvironment=ENVIRONMENT,
            computeResources=asking(1, "1Mi"),
            dispatch={
                "onLostShard": "relaunch" if name in RELAUNCHED else "wait",
                "lostShardGraceSeconds": GRACE_SECONDS,
                **DISPATCH.get(name, {}),
            },
        )
        for name, end in ENDINGS.items()
    ),
    queue(TEAM_QUEUE, weight=2, maxRunning=MAX_RUNNING[TEAM_QUEUE], namespace=TEAM_NAMESPACE),
    queue("contested", maxRunning=2),
    queue("metered", quota={"cpu": MAX_RUNNING["metered"]}),
]
REPORTING = ("report", "clumsy", "yielding", "gang")
EXPECTED = dict.fromkeys((*REPORTING, "silent"), "COMPLETED") | {"fatal": "FAILED", "linger": "CANCELLED"}
SHARES = {"report": 64, "yielding": 8, "gang": 2, "clumsy": 6, "silent": 8, "fatal": 8, "linger": 4}
QUEUES = ["default", "default", "default", *MAX_RUNNING]
# Only about this many runs may use the small queue. If it had a lasting backlog, the urgent runs would all
# start first, and none would have a run to preempt. They come in bursts, or they would seldom meet.
CONTESTED_RUNS, BURST = 2000, 100
BACKLOG = 300  # Submitting keeps this far ahead, so that it goes on for as long as the faults do.
PREEMPTED = """
    SELECT algorithm, count(*) FROM runs JOIN attempts ON run_seq = seq
    WHERE preempted_for IS NOT NULL AND runner_of IS NULL GROUP BY algorithm
"""


class JobRuns:
    def __init__(self, fleet, count, seed):
        self.fleet, self.count = fleet, count
        # The first lingers to the end, so that a lost shard always has something to relaunch.
        self.algorithms = ["linger", *Random(seed).choices(list(SHARES), list(SHARES.values()), k=count - 1)]
        self.accepted = {}  # The run's number, by its id.
        self._record = fleet.folder / "served"
        self._counted = (0, 0)  # The record's size, and its number of runs then.

    def submit(self, random, number):
        algorithm, queue = self.algorithms[number], self._queue_of(number)
        fields = algorithm.encode(), queue.encode(), _parameters(number)
        body = b'{"algorithm": "%s", "queue": "%s", "parameters": %s}' % fields
        headers = {"Idempotency-Key": f"run {number}"}
        headers |= bearer(self.fleet.team_token) if queue == TEAM_QUEUE else {}
        run_id = self.fleet.post(random, "/api/v1/runs", body, headers)["id"]
        self.accepted[run_id] = number
        return run_id

    @property
    def served(self):
        if (size := self._record.stat().st_size) != self._counted[0]:
            self._counted = size, len({line[:36] for line in self._record.read_bytes().splitlines()})
        return self._counted[1]

    @property
    def has_room(self):
        may_never_run = self.algorithms[: len(self.accepted)].count("linger")
        return len(self.accepted) - self.served < BACKLOG + may_never_run

    def violations(self, say):
        fleet, server = self.fleet, self.fleet.servers[0]
        stored = {run["id"]: run for name in SHARES for run in server.runs(algorithm=name)}
        algorithms = {run_id: self.algorithms[number] for run_id, number in self.accepted.items()}
        of_team = {run_id for run_id, number in self.accepted.items() if self._queue_of(number) == TEAM_QUEUE}
        by_attempt, by_run, misplaced = defaultdict(set), defaultdict(list), []
        for line in self._record.read_text().splitlines():
            run_id, attempt, job_uid, namespace = line.split()
            by_run[run_id].append(job_uid)
            by_attempt[run_id, attempt].add(job_uid)
            if (namespace == TEAM_NAMESPACE) != (run_id in of_team):
                misplaced.append(line)
        preempted = Counter(dict(fleet.installation.query(PREEMPTED)))
        say(f"{preempted.total()} attempts were preempted")
        with fleet.acting_as(fleet.team_token):
            seen_by_team = {run["id"] for run in server.runs()}
        return {
            "accepted runs that were lost": sorted(algorithms.keys() - stored.keys()),
            "stored runs that nobody was given": sorted(stored.keys() - algorithms.keys()),
            "runs that no shard ran": [
                each for each, name in algorithms.items() if name != "linger" and each not in by_run
            ],
            "runs with the wrong ending": [
                run for run_id, run in stored.items() if run["stage"] != EXPECTED.get(algorithms.get(run_id))
            ],
            "results that are not the run's own": [
                run_id
                for run_id, number in self.accepted.items()
                if algorithms[run_id] in REPORTING
                and server.http.get(f"/api/v1/runs/{run_id}/result").content != _parameters(number)
            ],
            "attempts with two Jobs that were served": [
                each for each, uids in by_attempt.items() if len(uids) > 1
            ],
            "runs that were served twice although they were to wait, or had finished": [
                each
                for each, uids in by_run.items()
                if set(uids[:-1]) - fleet.ended_jobs and algorithms[each] not in (*RELAUNCHED, *RESTARTED)
            ],
            "pods outside their queue's namespace": misplaced,
            "runs that the team sees of others, or misses of its own": sorted(seen_by_team ^ of_team),
            "preemptions of runs that do not allow it": sorted(preempted.keys() - {"yielding"}),
            "kinds of run that were never preempted": sorted({"yielding"} - preempted.keys()),
        }

    def _queue_of(self, number):
        algorithm = self.algorithms[number]
        if algorithm in CONTESTING and number // BURST % math.ceil(self.count / CONTESTED_RUNS) == 0:
            return "contested"
        # Those that linger would use up a quota for good, and those that yield would starve under one.
        return "default" if algorithm in ("linger", "yielding") else QUEUES[number % len(QUEUES)]


def _parameters(number):
    """Some are too large for the database, so that they and their results go through S3."""
    return json.dumps({"number": number} | ({"text": "x" * 40_000} if number % 23 == 0 else {})).encode()
