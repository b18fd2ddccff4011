import json

import pytest

from nexus.catalog.files import manifest_files, read_file
from nexus.catalog.manifests import read_manifest
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import InvalidRequest
from nexus.templates import documents
from tests.support.manifests import UPSTREAM_STYLE, template, write_manifests

GOOD = """\
apiVersion: science.sneaksanddata.com/v1
kind: NexusAlgorithmTemplate
metadata: {name: sample}
spec:
  container: {registry: r, image: i, versionTag: "1"}
  command: run
"""
WITH_SCHEMA = GOOD + "  dispatch: {parameterSchema: %s}\n"


def load(folder):
    return CatalogSnapshot(entry for path in manifest_files(folder) for entry in read_file(path))


def test_old_and_new_forms_load_unchanged():
    snapshot = CatalogSnapshot(read_file(UPSTREAM_STYLE))

    assert (sorted(snapshot.templates), snapshot.problems) == (["new-form", "old-form"], [])
    payload = snapshot.configuration("new-form", None).spec.as_manifest()["payloadConfiguration"]
    assert payload == {"payloadValidFor": "1h30m", "payloadSerializationMode": "s3"}


@pytest.mark.parametrize(
    ("text", "field", "reason"),
    [
        (GOOD.replace('"1"', "1.10"), "spec.container.versionTag", "put it in quotes"),
        (GOOD.replace("  command: run\n", ""), "spec.command", "is required"),
        (GOOD + "  comand: x\n", "spec.comand", "not a known field"),
        (GOOD + "  command: other\n", "line 7", "given twice"),
        (GOOD + "  args: [\n", "line 8", "expected"),
        (GOOD + '  args: ["\\0"]\n', "spec.args[0]", "NUL"),
        (GOOD + '  args: ["\\ud800"]\n', "line 7", "invalid Unicode"),
        (GOOD.replace("  command", "\u00a0\u00a0command"), "line 6", "no-break"),
        (GOOD.replace("kind: ", "kind:\u00a0"), "line 2", "no-break"),
        (GOOD.replace("  command", "\tcommand"), "line 6", "indented with a tab"),
        (GOOD.replace("run", "run\u00a0it"), "spec.command", "no-break"),
        (GOOD.replace("run", "|\n    run\n    it"), "spec.command", "line break"),
        (GOOD + "  <<: {command: other}\n", "line 7", "must come before 'command'"),
        (GOOD + "dispatch: {}\n", "dispatch", "belong under `spec`"),
        (WITH_SCHEMA % "{enum: [dk, no, se]}", "spec.dispatch.parameterSchema.enum", "in quotes"),
        (WITH_SCHEMA % "{type: string, default: off}", "spec.dispatch.parameterSchema.default", "in quotes"),
        (WITH_SCHEMA % "{properties: {x: {}, y: {}}}", "spec.dispatch.parameterSchema.properties", "quotes"),
        (
            GOOD + "  computeResources: {limits: {memory: 4GB}}\n",
            "spec.computeResources.limits.memory",
            "quantity",
        ),
        (
            GOOD + "  computeResources: {cpuLimit: 1, requests: {cpu: 2}}\n",
            "spec.computeResources.requests.cpu",
            "above",
        ),
        (
            GOOD + "  payloadConfiguration: {payloadValidFor: 2d}\n",
            "spec.payloadConfiguration.payloadValidFor",
            "no days",
        ),
        (
            GOOD + "  runtimeEnvironment: {environmentVariables: [{name: A, value: no}]}\n",
            "spec.runtimeEnvironment.environmentVariables[0].value",
            "put it in quotes",
        ),
        (
            GOOD + "  runtimeEnvironment: {storageMounts: {emptyDir: {name: a}}}\n",
            "spec.runtimeEnvironment.storageMounts.emptyDir.mountPath",
            "is required",
        ),
        (GOOD + "  args: &loop [*loop]\n", "spec", "levels"),
        (GOOD.replace("sample", "Sample"), "metadata.name", "lower-case"),
        (GOOD.replace("Template", "Tempalte"), "kind", "must be"),
        (GOOD.replace("/v1", "/v2"), "apiVersion", "must be"),
        ("debug: !!bool maybe", "", "maybe"),
        ("[" * 100_000, "", "nested"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_broken_manifest_is_reported_and_the_others_work(tmp_path, text, field, reason):
    write_manifests(tmp_path, template("neighbour"))
    (tmp_path / "broken.yaml").write_text(text)

    snapshot = load(tmp_path)

    (problem,) = snapshot.problems
    assert (problem.source, problem.field) == (str(tmp_path / "broken.yaml"), field)
    assert reason in problem.reason
    assert list(snapshot.templates) == ["neighbour"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", GOOD.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.yaml", GOOD.encode("utf-16")),
        ("deep/er/A.YML", f"---\n# title\n---\n{GOOD}\n  args:\n---\nkind: ConfigMap\n".encode()),
        ("a.yaml", GOOD.replace('"1"', "2026-01-31").encode()),
        ("a.json", json.dumps(template("sample", "echo \U0001f600")).encode("utf-16")),
        ("a.json", json.dumps({"kind": "List", "items": [template("sample")]}, indent="\t").encode()),
    ],
)
def test_files_load_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(content)
    (tmp_path / "data.json").write_text('{"lines": 1}\n{"lines": 2}')
    (tmp_path / "loop.yaml").symlink_to("loop.yaml")
    (tmp_path / ".backup.yaml").write_text("[")

    snapshot = load(tmp_path)

    assert (list(snapshot.templates), snapshot.problems) == (["sample"], [])


def test_values_are_those_that_kubectl_gives(tmp_path):
    (tmp_path / "a.yaml").write_text(
        GOOD.replace("run", ">\n    run it")
        + "  args: [--sep, =, 12:30]\t# a comment\n"
        + "  dispatch:\n    memoizeSeconds: 2.592e+06\n"
        + "    parameterSchema:\n      type: [number, boolean, string]\n"
        + "      enum: [1e-3, 0o17, 'no', no]\n      minimum: 1e-6"
    )

    spec = load(tmp_path).configuration("sample", None).spec

    assert (spec.command_words, spec.args) == (["run", "it"], ["--sep", "=", "12:30"])
    assert spec.dispatch.memoize_seconds == 2_592_000
    assert spec.dispatch.parameter_schema["enum"] == [0.001, 15, "no", False]
    assert spec.dispatch.parameter_schema["minimum"] == 0.000001


def test_yaml_that_we_write_reads_back_the_same():
    document = {"y": ["n", "1e3", "0o17", "12:30", "=", "", 1e-06, 7, True, None]}

    assert documents.load(documents.dump(document)) == document


def test_differing_namesakes_are_refused_with_both_files_named(tmp_path):
    (tmp_path / "a.yaml").write_text(GOOD)
    (tmp_path / "a copy.yaml").write_text(GOOD.replace("run", "walk"))

    with pytest.raises(InvalidRequest, match=r"a\.yaml: metadata\.name: .* differently in .*a copy\.yaml"):
        load(tmp_path).configuration("sample", None)


def test_a_missing_workgroup_is_reported(tmp_path):
    snapshot = load(write_manifests(tmp_path, template("a", workgroup="nowhere")))

    assert [problem.field for problem in snapshot.problems] == ["spec.workgroupRef.name"]
    with pytest.raises(InvalidRequest, match="workgroup named 'nowhere'"):
        snapshot.configuration("a", None)


def test_a_cluster_may_have_fields_newer_than_ours():
    variables = [{"name": "A", "novelty": 1}]
    manifest = template("a", novelty=1, runtimeEnvironment={"novelty": 1, "environmentVariables": variables})

    assert read_manifest(manifest, "cluster", "ignore").problems == ()
