import re
import sys
from pathlib import Path

import pytest
import yaml

from nexus.plugins.loading import load_policy
from tests import references
from tests.support.manifests import asking, template, write_manifests
from tests.support.nexus import NEXUS, Server, clean_environment, nexus
from tests.support.programs import run

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", references.PAGES)
def test_the_reference_is_what_make_docs_would_write(name):
    assert references.path_of(name).read_text(encoding="utf-8") == references.page(name)


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(
            r"\]\(([\w./-]+\.md)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")
        ):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE
            )
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page, target)


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = re.findall(r"\]\(([\w./-]+\.md)", index.read_text(encoding="utf-8"))

    assert set(ROOT.glob("docs/**/*.md")) - {index.parent / target for target in listed} == {index}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["first-sweep", "first-server"])
def test_the_tutorial_prints_what_it_shows(name, tmp_path):
    page = (ROOT / f"docs/tutorials/{name}.md").read_text(encoding="utf-8")
    init, serve = (line.split() for line in re.findall(r"```sh\nnexus (.*)", page))
    session = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL)).splitlines()
    commands = [line.removeprefix("$ ") for line in session if line.startswith("$ ")]
    nexus(*init, cwd=tmp_path)
    for path, manifest in re.findall(r"Save this \w+ as `(.*?)`.*?```yaml\n(.*?)```", page, re.DOTALL):
        (tmp_path / path).write_text(manifest)

    with Server(tmp_path, *serve[1:], is_new=True) as server:
        variables = clean_environment(
            NEXUS_URL=server.url, NEXUS_PORT=str(server.port), NEXUS_DATA=str(server.data)
        )
        output = run("sh", "-c", "\n".join(["exec 2>&1", *commands]), cwd=tmp_path, env=variables)

    for shown in (line for line in session if not line.startswith("$ ")):
        assert re.search(".*".join(map(re.escape, shown.split("…"))), output), (shown, output)


@pytest.mark.parametrize(("name", "file"), [("write-an-algorithm", "echo.sh"), ("run-functions", "area.py")])
def test_the_first_algorithm_works_as_written(tmp_path, name, file):
    page = (ROOT / f"docs/how-to/{name}.md").read_text(encoding="utf-8")
    script, manifest, session = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    command, output = session.splitlines()
    (tmp_path / file).write_text(script)
    (tmp_path / "template.yaml").write_text(manifest)

    with Server(tmp_path, "--templates", tmp_path) as server:
        assert server.cli(*command.split()[2:]).stdout == output


@pytest.mark.slow
def test_the_client_works_as_written(tmp_path):
    example = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/how-to/use-python.md").read_text(encoding="utf-8"), re.DOTALL
    )[0]
    nexus("init", "savings", cwd=tmp_path)

    with Server(tmp_path, "--templates", "savings") as server:
        output = run(sys.executable, "-c", example, env=clean_environment(NEXUS_URL=server.url))

    assert (output.count("'median'"), output.count("50 years is beyond")) == (3, 1)


def test_the_queue_and_the_plugin_work_as_written(tmp_path):
    def examples(page):
        return re.findall(
            r"```\w+\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(encoding="utf-8"), re.DOTALL
        )

    plugin, enabling, _, extending = examples("how-to/write-a-plugin")
    (tmp_path / "service_plan.py").write_text(plugin)
    (tmp_path / "placement.yaml").write_text(enabling + examples("explanation/placement")[0])
    (tmp_path / "queue.yaml").write_text(examples("how-to/share-with-queues")[0])
    flags = (
        "--templates",
        write_manifests(tmp_path, template("a", computeResources=asking())),
        "--placement",
        tmp_path / "placement.yaml",
    )

    with Server(tmp_path, *flags, program=NEXUS, environment={"PYTHONPATH": str(tmp_path)}) as server:
        run_id = server.finished(server.submit("a", queue="research"))["id"]

        assert re.search(r"service_plan:NotDueForService +passed", server.cli("why", run_id).stdout)
    assert load_policy(yaml.safe_load(extending)).scorers[-1].weight == 2
