"""Runs a kubeconfig's credential plugin, by the ExecCredential protocol.

The official client can do that too. But it has no timeout, goes on without a credential if the plugin
fails, and runs the plugin for every call in a token's last five minutes.
"""

import atexit
import base64
import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from nexus.kube.errors import PluginError

TIMEOUT_SECONDS = 30
MAX_QUOTED = 500

_CLUSTER_FIELDS = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
_EXTENSION = "client.authentication.k8s.io/exec"


class Credential(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _Answer(msgspec.Struct, rename="camel"):
    api_version: str
    status: Credential


def run_plugin(
    plugin: Mapping[str, Any], folder: Path, cluster: Mapping[str, Any], authority: bytes
) -> Credential:
    """Run the plugin and return its credential.

    `plugin` and `cluster` are entries of a kubeconfig, which is in `folder`.
    """
    command, version = plugin["command"], plugin["apiVersion"]
    spec: dict[str, Any] = {"interactive": False}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _describe(cluster, authority)
    request = {"apiVersion": version, "kind": "ExecCredential", "spec": spec}
    environment = {
        **os.environ,
        **{each["name"]: str(each["value"]) for each in plugin.get("env") or ()},
        "KUBERNETES_EXEC_INFO": msgspec.json.encode(request).decode(),
    }
    subject = f"the credential plugin {command}"
    try:
        done = _run([command, *map(str, plugin.get("args") or ())], folder, environment)
    except subprocess.TimeoutExpired:
        raise PluginError(f"{subject} did not finish in {TIMEOUT_SECONDS} s") from None
    except OSError as error:
        hint = _on_one_line(plugin.get("installHint") or "")
        raise PluginError(f"{subject} cannot be run: {error.strerror}. {hint}".rstrip(". ")) from None
    if done.returncode:
        said = _on_one_line(done.stderr.decode(errors="replace"))
        raise PluginError(f"{subject} exited with code {done.returncode}: {said}".rstrip(": "))
    try:
        answer = msgspec.json.decode(done.stdout, type=_Answer)
    except msgspec.DecodeError as error:
        # The error's message does not quote the output, which may hold a token.
        raise PluginError(f"{subject} did not print an ExecCredential: {error}") from None
    if answer.api_version != version:
        raise PluginError(f"{subject} speaks {answer.api_version}, but the kubeconfig asks for {version}")
    credential = answer.status
    if not (credential.token or (credential.client_certificate_data and credential.client_key_data)):
        raise PluginError(f"{subject} gave neither a token nor a certificate with its key")
    return credential


def _run(command: list[str], folder: Path, environment: dict[str, str]) -> subprocess.CompletedProcess[bytes]:
    """Run the command.

    A plugin is often a wrapper around a cloud's own tool, so a timeout kills its whole process group.
    """
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:

        def kill() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        atexit.register(kill)
        try:
            output = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            kill()
            raise
        finally:
            atexit.unregister(kill)
    return subprocess.CompletedProcess(command, process.returncode, *output)


def _describe(cluster: Mapping[str, Any], authority: bytes) -> dict[str, Any]:
    described = {name: cluster[name] for name in _CLUSTER_FIELDS if name in cluster}
    if authority:
        described["certificate-authority-data"] = base64.b64encode(authority).decode()
    for extension in cluster.get("extensions") or ():
        if extension["name"] == _EXTENSION:
            described["config"] = extension["extension"]
    return described


def _on_one_line(text: str) -> str:
    """Shorten the text to one line.

    Whole words are dropped from the start, since a part of a token would escape the redaction.
    """
    line = " ".join(text.split())
    return line if len(line) <= MAX_QUOTED else "… " + line[-MAX_QUOTED:].partition(" ")[2]
