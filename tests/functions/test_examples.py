import json
import os
import re
import signal
from pathlib import Path

import pytest

from tests.functions.conftest import stop_private_server
from tests.functions.examples import Examples

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    yield Examples(folder := tmp_path_factory.mktemp("examples"))
    stop_private_server(folder)


@pytest.mark.parametrize("name", ["search", "pruning", "monte_carlo", "routes"])
def test_the_example_works_on_a_private_server(examples, name):
    getattr(examples, f"check_{name}")()


def test_the_long_run_resumes_from_its_checkpoint(examples):
    def evict(runner):
        status = examples.folder / f".nexus/private/local/jobs/{runner}/status.json"
        os.kill(json.loads(status.read_text())["runner"], signal.SIGTERM)

    examples.check_long_run(evict)


def test_the_readmes_first_screen_works_as_written(examples):
    page = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    function, rows, session = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    (examples.folder / "loan.py").write_text(function)
    (examples.folder / "loans.csv").write_text(rows)
    command = re.findall(r"\$ nexus (.*) > ", session)[0]

    assert ",COMPLETED,200000,0.04,30,954.83," in examples.nexus(command)
