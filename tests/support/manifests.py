"""Builders that supply the dull fields."""

import json
from pathlib import Path

API_VERSION = "science.sneaksanddata.com/v1"
UPSTREAM_STYLE = Path(__file__).with_name("upstream_style.yaml")
IMAGE = {"registry": "localhost", "image": "busybox", "versionTag": "local"}

STOPS_WHEN_ASKED = "trap 'exit 1' TERM; sleep 600 & wait"  # As process 1, a shell would ignore SIGTERM.

# This `podTemplate` meets the `restricted` Pod Security Standard.
CONFINED = {"securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}}
RESTRICTED = {
    "spec": {
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [{"name": "algorithm", **CONFINED}],
    }
}

# Each takes a URL. The first prints what is there, and the second sends its input.
GET = "curl -sSfL --noproxy '*'"
PUT = f"{GET} -o /dev/null -X PUT --data-binary @-"


def template(
    name, script="true", *, workgroup=None, deadline=None, retries=0, fatal=(), transient=(), **spec
):
    """Return a template that runs a shell script. `$` is escaped, or Kubernetes would expand `$(NAME)`."""
    environment = {"maximumRetries": retries, "deadlineSeconds": deadline} | spec.pop(
        "runtimeEnvironment", {}
    )
    defaults = {
        "container": IMAGE,
        "command": "sh -c",
        "args": [script.replace("$", "$$")],
        "runtimeEnvironment": {key: value for key, value in environment.items() if value is not None},
        "errorHandlingBehaviour": {"fatalExitCodes": list(fatal), "transientExitCodes": list(transient)},
    }
    if workgroup:
        defaults["workgroupRef"] = {"name": workgroup}
    return _manifest("NexusAlgorithmTemplate", name, defaults | spec)


def function(name, target=None, *, runners=None, dispatch=None, retries=None, **spec):
    """Return a template whose runs call `target`, by default the function of that name in `work`."""
    target = target or f"work:{name.replace('-', '_')}"
    dispatch = {"function": target, **({"runners": runners} if runners else {}), **(dispatch or {})}
    return template(
        name, **{"command": "python3", "args": [], "dispatch": dispatch, "retries": retries} | spec
    )


def workgroup(name, cluster=None, **spec):
    return _manifest("NexusAlgorithmWorkgroup", name, ({"cluster": cluster} if cluster else {}) | spec)


def queue(name, **spec):
    return _manifest("Queue", name, spec) | {"apiVersion": "nexus.runs/v1"}


def schedule(name, algorithm, cron="0 2 * * *", **spec):
    return _manifest("Schedule", name, {"algorithm": algorithm, "cron": cron, **spec}) | {
        "apiVersion": "nexus.runs/v1"
    }


def asking(cpu="1", memory="1Gi", **more):
    """Return a template's `computeResources`, with limits that equal the requests."""
    amounts = {"cpu": str(cpu), "memory": memory} | ({"nvidia.com/gpu": str(more["gpus"])} if more else {})
    return {"requests": amounts, "limits": amounts}


def write_manifests(folder, *manifests):
    folder.mkdir(parents=True, exist_ok=True)
    for manifest in manifests:
        draft = folder / ".draft"
        draft.write_text(json.dumps(manifest, indent=1))
        draft.replace(folder / f"{manifest['metadata']['name']}.{manifest['kind']}.yaml")
    return folder


def _manifest(kind, name, spec):
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}
