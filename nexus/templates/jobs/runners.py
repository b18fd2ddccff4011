"""The configuration of a pool's runners, and what their Jobs need beyond an ordinary one's."""

from nexus.runner import bundle
from nexus.templates.configuration import Configuration
from nexus.templates.models import TemplateSpec

# These settings apply to each run that a runner executes, and not to the runner.
_OF_RUNS = ("maxWaitSeconds", "memoryGrowth", "parameterSchema")


def runner_configuration(of_runs: Configuration) -> Configuration:
    """A runner that fails is not retried, because its pool starts another."""
    document = of_runs.as_manifest()
    spec = document["spec"]
    spec.pop("errorHandlingBehaviour", None)
    spec["runtimeEnvironment"] = spec.get("runtimeEnvironment", {}) | {"maximumRetries": 0}
    spec["dispatch"] = {name: value for name, value in spec["dispatch"].items() if name not in _OF_RUNS}
    spec["dispatch"]["requireResult"] = False
    return Configuration.model_validate(document | {"isRunner": True})


def arguments_of(spec: TemplateSpec) -> list[str]:
    return ["-c", bundle.BOOTSTRAP, "supervisor"] if spec.dispatch.function else spec.args


def variables_of(spec: TemplateSpec) -> dict[str, object]:
    """Return the variables from which the Python runner starts. A runner of another kind needs none."""
    if not (spec.dispatch.function and spec.dispatch.pool):
        return {}
    return {
        "NEXUS_FUNCTION": spec.dispatch.function,
        "NEXUS_MAX_RUNS": spec.dispatch.pool.max_runs,
        "NEXUS_IMPORT_SECONDS": spec.runtime_environment.deadline_seconds,
    }
