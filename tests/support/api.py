from tests.support.processes import eventually


class Api:
    """Calls a server's API through `self.http`, which the subclass provides."""

    def shards(self):
        return {shard["name"]: shard for shard in self.http.get("/api/v1/shards").json()["items"]}

    def logs(self, run_id):
        return eventually(
            lambda: (reply := self.http.get(f"/api/v1/runs/{run_id}/logs")).is_success and [reply.text]
        )[0]

    def submit(self, algorithm, parameters=None, **fields):
        response = self.http.post(
            "/api/v1/runs", json={"algorithm": algorithm, "parameters": parameters or {}, **fields}
        )
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def get(self, run_id, wait=0):
        response = self.http.get(f"/api/v1/runs/{run_id}", params={"wait": wait})
        assert response.status_code == 200, response.text
        return response.json()

    def finished(self, run_id):
        run = self.get(run_id, wait=90)
        assert run["finished"], run
        return run

    def started(self, run_id):
        """Wait until the shard says that the run has started. A payload request sets `startedAt` sooner."""

        def seen():
            run = self.get(run_id)
            is_told = run["finished"] or any(
                each["message"] == "The algorithm started." for each in run["history"]
            )
            return run["startedAt"] and is_told and run

        return eventually(seen, 90, f"{run_id} to start")

    def reason_mentions(self, run_id, text):
        try:
            return eventually(lambda: text in ((run := self.get(run_id))["reason"] or "") and run)
        except TimeoutError:
            raise AssertionError(f"{text!r} is not the reason of {self.get(run_id)}") from None

    def result(self, run_id):
        run = self.finished(run_id)
        assert run["stage"] == "COMPLETED", run
        return self.http.get(f"/api/v1/runs/{run_id}/result").content

    def cancel(self, run_id, policy="Background"):
        response = self.http.post(f"/api/v1/runs/{run_id}/cancel", json={"cancellationPolicy": policy})
        assert response.status_code == 200, response.text
        return response.json()

    def runs(self, **query):
        found, page = [], {"nextCursor": ""}
        while page["nextCursor"] is not None:
            position = {"cursor": page["nextCursor"]} if page["nextCursor"] else {}
            page = self.http.get("/api/v1/runs", params={"limit": 1000, **query, **position}).json()
            found += page["items"]
        return found

    def template_names(self):
        return [item["name"] for item in self.http.get("/api/v1/templates").json().get("items", [])]

    def sweep(self, algorithm, inputs, **fields):
        """Submit a sweep, and return its id and the ids of its runs."""
        sweep = self.http.post("/api/v1/sweeps", json={"algorithm": algorithm, **fields}).json()["id"]
        runs = [{"algorithm": algorithm, "parameters": row} for row in inputs]
        response = self.http.post("/api/v1/runs/batch", json={"runs": runs, "sweep": sweep})
        assert response.status_code == 202, response.text
        return sweep, response.json()["ids"]

    def events(self, path, after=None, **query):
        """Yield the stream's events that have data, as they come."""
        headers = {"Last-Event-ID": after} if after else {}
        with self.http.sse(f"/api/v1/{path}", params=query, headers=headers) as source:
            yield from (event for event in source if event.data)

    def messages(self, run_id):
        return [entry["message"] for entry in self.get(run_id)["history"]]
