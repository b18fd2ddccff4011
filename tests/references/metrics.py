import tempfile
from contextlib import closing
from types import SimpleNamespace

from nexus import metrics
from nexus.agent.gauges import AgentGauges
from nexus.agent.view import Informer
from nexus.server.gauges import InstallationGauges, ProcessGauges
from nexus.store.database import Database
from nexus.store.migrate import upgrade
from nexus.store.queries.fleet.members import Role
from nexus.workers.health import health_of
from tests.references.markdown import code, table


def listed(*collectors):
    """A family without samples has its labels only in a private attribute, or its collector has."""
    return table(
        ["Metric", "Type", "Labels", "Meaning"],
        (
            [
                code(family.name + "_total" * (family.type == "counter")),
                family.type,
                code(*getattr(family, "_labelnames", None) or getattr(collector, "_labelnames", ())),
                family.documentation,
            ]
            for collector in collectors
            for family in collector.collect()
        ),
    )


def blocks():
    worker = ProcessGauges(Role.WORKER, lambda: health_of([], True, {}))
    bare_node = SimpleNamespace(
        sign_of_koordinator=lambda: None, nodes=Informer("nodes"), pods=Informer("pods")
    )
    yield "# Metrics"
    yield "[Monitoring](../how-to/monitor.md#metrics) says where they are served."
    yield "## Of each process"
    yield "Each counts what it did itself, so add these up."
    yield listed(*metrics.COLLECTORS, worker)
    yield "## Of the installation"
    yield "Every server reads these from the database, so take their maximum."
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Database(f"sqlite:///{folder}/empty.db")) as database,
    ):
        upgrade(database)
        yield listed(InstallationGauges(database))
    yield "## Of the agent"
    yield "On its `--metrics-port`, which is 9090 in the chart. The last three are as Koordinator has them."
    yield listed(AgentGauges(bare_node, {}))
