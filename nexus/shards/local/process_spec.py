"""Turns a Job's manifest into the spec of a local process."""

import os
import re
import shutil
import socket
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nexus.loopback import LOOPBACK_HOSTS
from nexus.runner.variables import SCRATCH_FOLDER, SHARED_FOLDER
from nexus.shards.protocol import JobRefused
from nexus.templates.configuration import DEFAULT_GRACE_SECONDS
from nexus.templates.jobs.gangs import INDEX_FIELD
from nexus.templates.jobs.render import DEFAULT_BACKOFF_LIMIT, Manifest

_LOOPBACK = "127.0.0.1"
_INHERITED = re.compile(r"HOME|LANG|LANGUAGE|LC_\w+")
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_CHECK_URL = "{NEXUS__CLIENT__RECEIVER}/algorithm/v1/check/{NEXUS__ALGORITHM_NAME}/requests/{NEXUS_RUN_ID}"


def process_spec_of(
    job: Manifest, folder: Path, namespace: str, places: Mapping[str, Path]
) -> dict[str, Any]:
    """`places` has variables that name folders of the shard's, in place of a pod's volume."""
    spec, replicas = job["spec"], job["spec"].get("completions")
    pod = spec["template"]["spec"]
    fields = {"metadata.name": job["metadata"]["name"], "metadata.namespace": namespace}
    if replicas:
        container = _on_loopback(pod["containers"][0], replicas)
        members = [
            _member(
                container,
                fields | {INDEX_FIELD: str(rank)},
                folder,
                {**places, SCRATCH_FOLDER: places[SCRATCH_FOLDER] / str(rank)},
            )
            for rank in range(replicas)
        ]
    else:
        members = [_member(pod["containers"][0], fields, folder, places)]
    _check_runnable(members[0]["command"][0], folder, members[0]["environment"]["PATH"])
    codes = {
        rule["action"]: rule["onExitCodes"]["values"]
        for rule in spec["podFailurePolicy"]["rules"]
        if "onExitCodes" in rule
    }
    return {
        "labels": job["metadata"]["labels"],
        "members": members,
        "is_gang": bool(replicas),
        "grace_seconds": pod.get("terminationGracePeriodSeconds", DEFAULT_GRACE_SECONDS),
        "folder": str(folder),
        "check_url": _CHECK_URL.format_map(defaultdict(str, members[0]["environment"])),
        "deadline_seconds": spec.get("activeDeadlineSeconds"),
        "retries": spec.get("backoffLimit", DEFAULT_BACKOFF_LIMIT),
        "fatal_codes": codes.get("FailJob", []),
        "transient_codes": codes.get("Ignore", []),
    }


def _member(
    container: Manifest, pod_fields: dict[str, str], folder: Path, places: Mapping[str, Path]
) -> dict[str, Any]:
    variables = _variables(container, pod_fields)
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    environment = inherited | {"PATH": default_path()} | variables | _proxy_exceptions(variables)
    environment |= {name: str(path) for name, path in {**places, SHARED_FOLDER: folder}.items()}
    command = [_expand(word, variables) for word in (*container["command"], *container.get("args", ()))]
    return {"command": command, "environment": environment}


def _on_loopback(container: Manifest, replicas: int) -> Manifest:
    """All the members of all gangs share this machine's address, so each gang needs a port of its own."""
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    ours = {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "NEXUS_PEERS": ",".join([_LOOPBACK] * replicas),
    }
    replaced = [
        each | {"value": ours[each["name"]]} if each["name"] in ours else each for each in container["env"]
    ]
    return container | {"env": replaced}


def default_path() -> str:
    """Return a PATH with the server's own Python first, even if its environment was not activated."""
    own = str(Path(sys.executable).parent)
    return os.pathsep.join(dict.fromkeys([own, *os.get_exec_path()]))


def _proxy_exceptions(variables: Mapping[str, str]) -> dict[str, str]:
    """Exempt loopback from any proxy.

    A template may name a proxy to reach the internet, and that proxy cannot reach the server.
    """
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in variables):
        return {}
    given = variables.get("no_proxy") or variables.get("NO_PROXY")
    hosts = given if given == "*" else ",".join(filter(None, (given, *LOOPBACK_HOSTS)))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _variables(container: Manifest, pod_fields: dict[str, str]) -> dict[str, str]:
    for source in container.get("envFrom", ()):
        _refuse_unless_optional("mappedEnvironmentVariables", source)
    variables: dict[str, str] = {}
    for variable in container["env"]:
        name, source = variable["name"], variable.get("valueFrom")
        if not source:
            variables[name] = _expand(variable.get("value", ""), variables)
        elif "fieldRef" in source:
            fields = {**pod_fields, "spec.nodeName": os.uname().nodename}
            variables[name] = fields.get(source["fieldRef"]["fieldPath"], "")
        else:
            _refuse_unless_optional(f"The variable {name}", source)
    return variables


def _refuse_unless_optional(user: str, source: Manifest) -> None:
    for kind, reference in source.items():
        if isinstance(reference, dict) and not reference.get("optional"):
            name = reference.get("name", reference.get("resource"))
            raise JobRefused(
                f"{user} needs the {kind} '{name}', and a local shard has no cluster to read that from. "
                "Give a plain value, or mark it `optional: true`."
            )


def _expand(text: str, variables: Mapping[str, str]) -> str:
    """Expand variables as the kubelet does: `$(NAME)` if it is defined, and `$$` for a dollar sign."""
    return _REFERENCE.sub(lambda match: "$" if match[1] is None else variables.get(match[1], match[0]), text)


def _check_runnable(program: str, folder: Path, search_path: str) -> None:
    if not folder.is_dir():
        raise JobRefused(f"The template's folder {folder} is gone.")
    if "/" in program:
        if not shutil.which(folder / program):
            raise JobRefused(f"The command '{program}' is not an executable file in {folder}.")
    elif not shutil.which(
        program, path=os.pathsep.join(str(folder / part) for part in search_path.split(":"))
    ):
        raise JobRefused(f"The command '{program}' was not found on the PATH.")
