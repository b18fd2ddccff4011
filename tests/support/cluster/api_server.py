"""Calls to a cluster's API server, for what tests do often, since kubectl is slow to start."""

import json

import urllib3

from tests.support.manifests import API_VERSION

FIELD_MANAGER = "tests"


class ApiError(OSError):
    def __init__(self, status, body):
        super().__init__(f"The API server answered {status}: {body}")
        self.status = status


class ApiServer:
    def __init__(self, port, authority, token):
        self._pool = urllib3.HTTPSConnectionPool(
            "127.0.0.1", port, maxsize=64, ca_certs=authority, retries=False
        )
        self._headers = {"Authorization": f"Bearer {token}"}
        self._resources = {}

    def close(self):
        self._pool.close()

    def call(self, method, path, body=None, content_type="application/json"):
        headers = self._headers | {"Content-Type": content_type}
        try:
            answer = self._pool.urlopen(method, path, body and json.dumps(body), headers, timeout=30)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(error) from error
        if answer.status >= 400:
            raise ApiError(answer.status, answer.data.decode())
        return answer.data.decode()

    def stream(self, method, path, content, content_type):
        """Return the answer unread, whatever its status."""
        headers = self._headers | {"Content-Type": content_type}
        return self._pool.urlopen(method, path, content, headers, timeout=None, preload_content=False)

    def apply(self, namespace, manifest):
        """Create or change the object by server-side apply."""
        about = manifest["metadata"]
        path = self._path(
            [manifest["apiVersion"]], manifest["kind"].lower(), about.get("namespace", namespace)
        )
        query = f"fieldManager={FIELD_MANAGER}&force=true&fieldValidation=Strict"
        self.call("PATCH", f"{path}/{about['name']}?{query}", manifest, "application/apply-patch+yaml")

    def find(self, namespace, item):
        """Return the object that KIND/NAME names, or None."""
        kind, name = item.split("/")
        path = self._path(["v1", "batch/v1", API_VERSION], kind, namespace)
        try:
            return json.loads(self.call("GET", f"{path}/{name}"))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _path(self, versions, kind, namespace):
        for version in versions:
            root = "/api/v1" if version == "v1" else f"/apis/{version}"
            if (version, kind) not in self._resources:  # Its CRD may be new.
                for each in json.loads(self.call("GET", root))["resources"]:
                    self._resources[version, each["singularName"]] = each
            if resource := self._resources.get((version, kind)):
                scope = f"/namespaces/{namespace}" if resource["namespaced"] else ""
                return f"{root}{scope}/{resource['name']}"
        raise LookupError(f"The cluster has no {kind} in {versions}.")
