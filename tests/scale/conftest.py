import pytest

from tests.server.conftest import write_templates
from tests.support.manifests import template, write_manifests

MARK = template("mark", 'echo "$NEXUS_RUN_ID" >> launches')


@pytest.fixture(autouse=True)
def templates(tmp_path):
    return write_manifests(write_templates(tmp_path / "templates"), MARK)


@pytest.fixture
def launches(templates):
    """The run's id for each time that the template `mark` has run."""
    (templates / "launches").touch()
    return lambda: sorted((templates / "launches").read_text().split())
