"""A runner whose exchanges a test makes by hand, while its Job only sleeps."""

from nexus.runs.exchange import Error, ExchangeRequest, RunReport
from nexus.store.queries import pools
from tests.support.manifests import template


def pooled(name, script="exec sleep 600", *, dispatch=None, retries=None, runners=None, **spec):
    return template(
        name, script, retries=retries, dispatch={"runners": runners or {}, **(dispatch or {})}, **spec
    )


def runners_of(pipeline):
    return pipeline.database.read(pools.runners_of)


class HandRunner:
    def __init__(self, pipeline, attempt):
        self.pipeline, self.attempt, self.id = pipeline, attempt, attempt.run_id
        self.sequence, self.held, self.answer = 0, {}, None

    def exchange(self, take=1, reports=(), **fields):
        """Make one exchange. The runner keeps each run until it reports it or is told to stop it."""
        self.sequence += 1
        for report in reports:
            self.held.pop(report.id, None)
        request = {
            "sequence": self.sequence,
            "holding": list(self.held),
            "reports": list(reports),
            "take": take,
        }
        self.answer = self.pipeline.exchanges.exchange(self.attempt, ExchangeRequest(**request | fields))
        reply = self.answer.reply
        self.held = {each: run for each, run in self.held.items() if each not in reply.stop}
        self.held |= {run.id: run for run in reply.runs}
        return reply

    def take(self, count=1):
        return [run.id for run in self.exchange(count).runs]

    def report(self, run_id, error=None, *, take=0, **fields):
        outcome = {"error": Error(error, **fields)} if error else {"result": "1"} | fields
        return self.exchange(take, [RunReport(run_id, self.held[run_id].attempt, **outcome)])
