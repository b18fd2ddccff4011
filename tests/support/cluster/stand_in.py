"""A stand-in kubelet, for load: it runs each pod's command as a plain process, and reports its status.

The API server, scheduler and Job controller are real. It passes the shards' conformance tests.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager, suppress

import urllib3

BRIEF_SECONDS = 0.5  # As with a real kubelet, a pod that ends sooner is never seen running.


@contextmanager
def stand_in_node(cluster, folder, resources=None, taints=(), stays=False):
    """Commands start in `folder`. If it `stays`, its Node is left behind, as after a machine's death."""
    name = f"stand-in-{uuid.uuid4().hex[:8]}"
    capacity = {"cpu": "1000", "memory": "1Ti", "pods": "10000"} | (resources or {})
    status = {
        "capacity": capacity,
        "allocatable": capacity,
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    node = {"metadata": {"name": name}, "spec": {"taints": list(taints)}, "status": status}
    cluster.apply({"apiVersion": "v1", "kind": "Node", **node})
    command = [sys.executable, __file__, str(cluster.port), str(cluster.authority), name]
    with subprocess.Popen(
        command, cwd=folder, env={"PATH": os.environ["PATH"], "TOKEN": cluster.token}
    ) as process:
        try:
            yield name
        finally:
            process.terminate()
            process.wait()
            if not stays:
                cluster.api.call("DELETE", f"/api/v1/nodes/{name}")


class Kubelet:
    def __init__(self, port, authority):
        self._api = urllib3.HTTPSConnectionPool(
            "127.0.0.1", port, maxsize=64, ca_certs=authority, retries=urllib3.Retry(5, allowed_methods=None)
        )
        self._headers = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
        self._containers = {}
        self._following = threading.Lock()

    def call(self, method, path, body=None, **options):
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = self._headers | {"Content-Type": kind}
        return self._api.request(method, path, body=body and json.dumps(body), headers=headers, **options)

    def run(self, node):
        threading.Thread(target=self._stay_ready, args=[node], daemon=True).start()
        watch = threading.Thread(target=self._watch, args=[node], daemon=True)
        try:
            watch.start()
            # If this thread blocked on the watch, it would miss a signal that came just before the read.
            while watch.is_alive():
                time.sleep(0.05)
        finally:
            self._following.acquire()
            self._api.close()  # A machine that dies does not report on its pods.
            for container in self._containers.values():
                container.signal(signal.SIGKILL)

    def _watch(self, node):
        watch = f"/api/v1/pods?watch=true&resourceVersion=0&fieldSelector=spec.nodeName%3D{node}"
        with suppress(urllib3.exceptions.ClosedPoolError):
            while True:
                for line in self.call("GET", watch, preload_content=False):
                    if (event := json.loads(line))["type"] != "ERROR":
                        with self._following:
                            self._follow(event["object"], event["type"] == "DELETED")

    def _stay_ready(self, node):
        while True:
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": _now()}
            self.call("PATCH", f"/api/v1/nodes/{node}/status", {"status": {"conditions": [ready]}})
            time.sleep(10)

    def _follow(self, pod, is_gone):
        metadata = pod["metadata"]
        container, grace = self._containers.get(metadata["uid"]), metadata.get("deletionGracePeriodSeconds")
        if is_gone or grace is not None:
            if container and container.is_alive():
                container.stop(0 if is_gone else grace)
            elif grace and not is_gone:
                self.call("DELETE", _path_of(pod), {"gracePeriodSeconds": 0})
            if is_gone:
                self._containers.pop(metadata["uid"], None)
        elif container is None and pod["status"]["phase"] == "Pending":
            self._containers[metadata["uid"]] = Container(self, pod)


class Container(threading.Thread):
    def __init__(self, kubelet, pod):
        super().__init__(daemon=True)
        self._kubelet = kubelet
        self._path = _path_of(pod)
        self._metadata, self._spec = pod["metadata"], pod["spec"]["containers"][0]
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._is_deleted = False
        variables = _variables(self._spec, pod["metadata"])
        self._volume = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        for name in ("NEXUS_CACHE_FOLDER", "NEXUS_SCRATCH_FOLDER"):  # In a real pod they are on an emptyDir.
            variables[name] = f"{self._volume.name}/{name}"
        self._process = subprocess.Popen(
            [_expand(word, variables) for word in (*self._spec["command"], *self._spec.get("args", ()))],
            env={"PATH": os.environ["PATH"]} | variables,
            stdout=self._output,
            stderr=self._output,
            process_group=0,
        )
        self.start()

    def run(self):
        times = {"startedAt": _now()}
        try:
            self._process.wait(BRIEF_SECONDS)
        except subprocess.TimeoutExpired:
            self._report("Running", {"running": times})
        code = self._process.wait()
        code = code if code >= 0 else 128 - code
        self._volume.cleanup()
        with self._output as output:
            output.seek(0)
            message = output.read()[-2048:].decode(errors="replace") if code else ""
        ended = times | {"exitCode": code, "reason": "Error" if code else "Completed", "message": message}
        self._report("Failed" if code else "Succeeded", {"terminated": ended})
        if self._is_deleted:
            self._kubelet.call("DELETE", self._path, {"gracePeriodSeconds": 0})

    def stop(self, grace):
        if not self._is_deleted and grace:
            self._record_event("Killing")
        self._is_deleted = True
        self.signal(signal.SIGTERM)
        killer = threading.Timer(grace, self.signal, [signal.SIGKILL])
        killer.daemon = True
        killer.start()

    def signal(self, number):
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def _record_event(self, reason):
        pod = {field: self._metadata[field] for field in ("name", "namespace", "uid")}
        event = {
            "metadata": {"generateName": f"{pod['name']}."},
            "involvedObject": pod | {"kind": "Pod", "fieldPath": f"spec.containers{{{self._spec['name']}}}"},
            "reason": reason,
            "lastTimestamp": _now(),
        }
        self._kubelet.call("POST", f"/api/v1/namespaces/{pod['namespace']}/events", event)

    def _report(self, phase, state):
        is_ready = phase == "Running"
        container = {
            "name": self._spec["name"],
            "image": self._spec["image"],
            "imageID": "",
            "restartCount": 0,
        }
        status = {
            "phase": phase,
            "conditions": [{"type": each, "status": str(is_ready)} for each in ("ContainersReady", "Ready")],
            "containerStatuses": [container | {"ready": is_ready, "state": state}],
        }
        with suppress(urllib3.exceptions.ClosedPoolError):
            self._kubelet.call("PATCH", f"{self._path}/status", {"status": status})


def _path_of(pod):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"])


def _now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _variables(container, metadata):
    fields = {
        f"metadata.{kind}['{name}']": value
        for kind in ("labels", "annotations")
        for name, value in metadata.get(kind, {}).items()
    }
    fields["metadata.namespace"] = metadata["namespace"]
    variables = {}
    for variable in container["env"]:
        if "valueFrom" not in variable:
            variables[variable["name"]] = _expand(variable.get("value", ""), variables)
        elif reference := variable["valueFrom"].get("fieldRef"):
            variables[variable["name"]] = fields[reference["fieldPath"]]
    return variables


def _expand(text, variables):
    return re.sub(
        r"\$\$|\$\((\w*)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    Kubelet(int(sys.argv[1]), sys.argv[2]).run(sys.argv[3])
