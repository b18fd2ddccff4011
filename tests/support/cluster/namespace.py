import base64

from tests.support.processes import eventually


def secret(name, kind="Opaque", labels=None, **values):
    data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "data": data}


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


class Namespace:
    """A test's own part of a shared cluster."""

    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name
        cluster.create_namespace(name)

    def kubectl(self, *arguments, stdin=None):
        return self.cluster.kubectl("-n", self.name, *arguments, stdin=stdin)

    def apply(self, *manifests):
        for manifest in manifests:
            self.cluster.api.apply(self.name, manifest)

    def find(self, item):
        return self.cluster.api.find(self.name, item)

    def secret(self, name):
        found = self.find(f"secret/{name}")
        return found and {
            key: base64.b64decode(value).decode() for key, value in found.get("data", {}).items()
        }

    def status(self, name, kind="nexusalgorithmtemplate", **reasons):
        """Once its conditions have these reasons."""

        def matching():
            nonlocal status
            status = self.find(f"{kind}/{name}").get("status", {})
            status |= {condition["type"]: condition for condition in status.get("conditions", ())}
            return all(status.get(each, {}).get("reason") == reason for each, reason in reasons.items())

        status = {}
        try:
            eventually(matching, 45)
        except TimeoutError:
            raise AssertionError(f"{name} does not have {reasons}: {status}") from None
        return status
