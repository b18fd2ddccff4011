import json
import tempfile
from pathlib import Path

from tests.support.programs import conda, run

CHART = Path(__file__).parents[2] / "charts/nexus"


def helm(*arguments, values=None, cluster=None):
    with tempfile.TemporaryDirectory() as home:
        given = ["--values", "-"] if values else []
        environment = {"HOME": home, "KUBECONFIG": str(cluster.kubeconfig) if cluster else f"{home}/none"}
        program = conda("helm", "kubernetes-helm") / "helm"
        return run(program, *arguments, *given, input=json.dumps(values), env=environment)
