"""Runs the examples in `examples/functions`, at a smaller size, on a private server or on a fleet."""

import json
import re
import shutil
import sys
from pathlib import Path

from nexus.client import Client
from tests.support.nexus import clean_environment, nexus
from tests.support.processes import eventually
from tests.support.programs import run

SMALLER = {"range(20)": "range(1)", "TASKS = 20_000": "TASKS = 100", "n_trials=8": "n_trials=5"}


class Examples:
    def __init__(self, folder, **variables):
        self.folder, self.variables = folder, variables
        changes = SMALLER | ({"Client.local()": "Client()"} if variables else {})
        shutil.copytree(Path(__file__).parents[2] / "examples/functions", folder, dirs_exist_ok=True)
        for path in folder.glob("*.py"):
            for old, new in changes.items():
                path.write_text(path.read_text().replace(old, new))

    def python(self, script):
        return run(sys.executable, script, cwd=self.folder, env=clean_environment(**self.variables))

    def nexus(self, command):
        done = nexus(*command.split(), cwd=self.folder, environment=self.variables, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def check_search(self):
        self.python("search.py")
        rows = list(map(json.loads, self.nexus("results last").splitlines()))
        self.nexus(f"download {rows[0]['id']} --to first")
        assert (len(rows), max(row["result"]["score"] for row in rows) > 0.95) == (10, True)
        assert (self.folder / "first/errors.png").read_bytes().startswith(b"\x89PNG")
        assert b"sklearn.svm" in (self.folder / "best.pkl").read_bytes()

    def check_pruning(self):
        pruned = int(self.python("pruning.py").split()[1])
        assert self.nexus("list --tag pruning").count("CANCELLED") == pruned > 0

    def check_monte_carlo(self):
        assert abs(float(self.python("monte_carlo.py").split()[-1]) - 3.14159) < 0.001

    def check_routes(self):
        self.python("routes.py")
        command = re.findall(r"nexus (run .*)", (self.folder / "routes.py").read_text())[0]
        rows = list(map(json.loads, self.nexus(command).splitlines()))
        (distances := self.folder / "distances.npy").unlink()
        assert [len(set(row["result"]["route"])) for row in rows] == [6 + depot % 7 for depot in range(40)]
        assert f"input  {distances.name}  200.1 MB" in self.nexus(f"files {rows[0]['id']}")

    def check_long_run(self, evict):
        run_id = self.nexus("run long_run.py:count_primes -p steps=40").strip()

        def get():
            return json.loads(self.nexus(f"get {run_id} --json"))

        evict(eventually(lambda: (found := get())["reported"] and found, 120)["attempts"][0]["runner"])
        url, token = (self.variables.get(name) for name in ("NEXUS_URL", "NEXUS_TOKEN"))
        with Client(url, token) if url else Client.local(self.folder) as client:
            result = client.run(run_id).result(120)
        assert (result["primes"], result["resumed_at"] > 0) == (4203, True)
