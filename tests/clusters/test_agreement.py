"""A folder and a cluster give the same spec for the same YAML, or both refuse it."""

import json
import random
import subprocess

from nexus.catalog.files import read_file
from nexus.catalog.manifests import read_manifest
from tests.support.manifests import UPSTREAM_STYLE

WORDS = """
    y Y n yes No ON off oN true TRUE tRue null ~ Null dk = << 12:30 1:20:30.5 2027-01-31
    0 -0 007 089 0o17 0x1F 0b11 1_000 +5 1. .5 -.5 0.5 1.0 1.10 1e3 1E3 1e-3 1e-6 2.592e+06 1e21
    1e999 .inf .nan 2027-01-31T10:00:00Z
    500m 4Gi 4GB 1h30m 0x 1e 1.2.3 a?b a#b a:b http://x/y?z=1 --sep 'no' "1e3" '' "\\u00e5" Århus"""
PIECES = [*"0011789._-+eE", "0x", "0o"]
TEMPLATE = """\
apiVersion: science.sneaksanddata.com/v1
kind: NexusAlgorithmTemplate
metadata: {name: NAME}
spec:
  container: {registry: r, image: i, versionTag: v1}
  command: run
"""
WORKGROUP = TEMPLATE.partition("  container")[0].replace("Template", "Workgroup") + "  cluster: east\n"
QUEUE = "apiVersion: nexus.runs/v1\nkind: Queue\nmetadata: {name: NAME}\nspec:\n"
# Each @ is filled with a value.
SHAPES = [
    *[TEMPLATE + "  dispatch:\n    parameterSchema:\n      examples:\n      - @\n      - [@, {a: @}]"] * 6,
    TEMPLATE + "  dispatch: {parameterSchema: {properties: {a: {enum: [@, @]}}}}",
    TEMPLATE + "  dispatch: {parameterSchema: {properties: {a: {type: string, examples: [@]}}}}",
    TEMPLATE + "  dispatch: {memoizeSeconds: @}",
    TEMPLATE + "  dispatch: {fallback: @}",
    TEMPLATE + "  args: [--flag, @]\t# a comment",
    TEMPLATE + "  computeResources: {limits: {cpu: @}}",
    TEMPLATE + "  computeResources: {cpuLimit: 2, defaultResourceQuota: @}",
    TEMPLATE + "  runtimeEnvironment:\n    maximumRetries:\t@",
    TEMPLATE + "  runtimeEnvironment: {environmentVariables: [{name: A, value: @}]}",
    TEMPLATE + "  runtimeEnvironment: {storageMounts: {emptyDir: {name: a, mountPath: /a, readOnly: @}}}",
    TEMPLATE.replace("v1}", "@}"),
    WORKGROUP + "  tolerations: [{key: a, value: @}, {key: b, tolerationSeconds: 6e1}]",
    QUEUE + "  weight: @",
    QUEUE + "  quota: {cpu: @}",
]
FIXED = [
    *(TEMPLATE + f"  dispatch: {{parameterSchema: {{properties: {{{key}: {{}}}}}}}}" for key in "xyn1~"),
    TEMPLATE.replace("run", ">\n    python\n    main.py"),
    TEMPLATE + "  computeResources: {limits: {cpu: 0.5}}",
    TEMPLATE + "  computeResources: {limits: &a {cpu: 1, memory: 1Gi}, requests: {<<: *a, cpu: 0.5}}",
    TEMPLATE + "  args: [&a one, *a, &a two, *a]",
    TEMPLATE + "  args:\n  runtimeEnvironment: {annotations: {a: null, 1: b}}",
    TEMPLATE + "  runtimeEnvironment: {storageMounts: {emptyDir: {name: a, mountPath: /a, medium: Memory}}}",
    TEMPLATE + "  runtimeEnvironment: {environmentVariables: [{name: A, valeu: a}]}",
    TEMPLATE + "  runtimeEnvironment: {mappedEnvironmentVariables: [{secretRef: {name: a, key: b}}]}",
    TEMPLATE + "  comand: run",
    TEMPLATE + "dispatch: {priority: 1}",
    WORKGROUP + "  clusters: []",
    WORKGROUP + "  affinity: {nodeAfinity: {}}",
    QUEUE,
    QUEUE.replace("NAME", "NAME, labels: {version: 1.0}"),
]


def manifests(count):
    chance, words = random.Random(1), WORDS.split()

    def value():
        return chance.choice(words) if chance.random() < 0.7 else "".join(chance.choices(PIECES, k=3))

    yield from FIXED
    for shape in chance.choices(SHAPES, k=count):
        first, *rest = shape.split("@")
        yield first + "".join(value() + part for part in rest)


def outcome(entry):
    """As JSON, in which 1, 1.0 and true differ. `kubectl apply` never sends a field that is null."""
    return entry.spec and json.dumps(entry.spec.as_manifest(), sort_keys=True).replace('{"a": null}', "{}")


def test_a_folder_and_a_cluster_agree(control_plane, tmp_path):
    texts = {f"m{index}": text.replace("NAME", f"m{index}") for index, text in enumerate(manifests(400))}
    for name, text in texts.items():
        (tmp_path / f"{name}.yaml").write_text(text + "\n")

    def apply(output, *paths):
        command = ["kubectl", "apply", "--dry-run=server", "-o", output, *(f"-f={path}" for path in paths)]
        return subprocess.run(command, env=control_plane.environment, capture_output=True, text=True).stdout

    # kubectl prints no JSON if it refuses any file, so the first call finds those that it takes.
    taken = [tmp_path / f"{name.partition('/')[2]}.yaml" for name in apply("name", tmp_path).split()]
    stored = json.loads(apply("json", *taken))["items"]
    entries = [read_manifest(each, "cluster", "ignore") for each in stored]
    in_cluster = {entry.name: outcome(entry) for entry in entries}
    in_folder = {name: outcome(*read_file(tmp_path / f"{name}.yaml")) for name in texts}

    differences = [
        (text.partition("spec:")[2], in_folder[name], in_cluster.get(name))
        for name, text in texts.items()
        if in_folder[name] != in_cluster.get(name)
    ]
    assert not differences, "\n\n".join("\n".join(map(str, each)) for each in differences)
    assert 100 < sum(map(bool, in_folder.values())) < len(texts) - 100


def test_a_cluster_takes_upstreams_manifests(control_plane):
    taken = control_plane.kubectl("apply", "--dry-run=server", "-o", "name", "-f", UPSTREAM_STYLE)

    assert {"new-form", "old-form"} <= {name.partition("/")[2] for name in taken.split()}
