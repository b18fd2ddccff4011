import re
from pathlib import Path

from nexus.settings import Settings, flag
from tests.support.nexus import Server

ROOT = Path(__file__).parents[1]


def test_every_setting_is_documented_as_it_is_declared():
    page = (ROOT / "docs/operating.md").read_text(encoding="utf-8")

    documented = dict(re.findall(r"^\| `(--[\w-]+)` \|[^|]*\| (.*) \|$", page, re.MULTILINE))

    assert documented == {flag(name): field.description for name, field in Settings.model_fields.items()}


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(
            r"\]\(([\w/]+\.md)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")
        ):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE
            )
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (
                page,
                target,
            )


def test_the_first_algorithm_works_as_written(tmp_path):
    page = (ROOT / "docs/algorithms.md").read_text(encoding="utf-8")
    script, manifest, session = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    command, output = session.splitlines()
    (tmp_path / "echo.sh").write_text(script)
    (tmp_path / "echo.yaml").write_text(manifest)

    with Server(tmp_path, "--templates", tmp_path) as server:
        assert server.cli(*command.split()[2:]).stdout == output
