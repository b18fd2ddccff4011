import pytest
import yaml

from nexus.templates.models import TemplateSpec, WorkgroupSpec
from tests.support.cluster.control_plane import CRDS


def fields_of(schema, definitions):
    for option in schema.get("anyOf", [schema]):
        resolved = definitions[option["$ref"].rpartition("/")[2]] if "$ref" in option else option
        for name, child in resolved.get("properties", {}).items():
            yield name
            yield from (f"{name}.{path}" for path in fields_of(child, definitions))


@pytest.mark.parametrize(("plural", "model"), [("templates", TemplateSpec), ("workgroups", WorkgroupSpec)])
def test_a_cluster_would_prune_no_field_that_we_read(plural, model):
    (version,) = yaml.safe_load((CRDS / f"nexusalgorithm{plural}.yaml").read_text())["spec"]["versions"]
    ours = model.model_json_schema()

    declared = set(fields_of(version["schema"]["openAPIV3Schema"]["properties"]["spec"], {}))

    assert declared - {"payloadConfiguration.payloadSerialization"} == set(fields_of(ours, ours.get("$defs")))
