"""Schemathesis, on the server's own description of itself."""

import re

import pytest

from tests.support.nexus import NEXUS, nexus

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("server", ["postgresql"], indirect=True)  # It refuses more values than SQLite does.
@pytest.mark.parametrize("aim", ["at random", "at a real run"])
def test_no_request_gives_a_server_error(server, tmp_path, aim):
    """Random ids get no further than a 404, so the second round is given a run and its attempt's token."""
    settings = f'seed = 1\n[headers]\nAuthorization = "{server.http.headers["Authorization"]}"\n'
    settings += '[parameters]\n"query.wait" = 0\n"query.duration" = 0\n'
    flags = (
        "--checks not_a_server_error --phases coverage,fuzzing --max-examples 10 --max-redirects 0 --no-color"
    )
    if aim == "at a real run":
        run_id = server.submit("hold")
        token = server.variables_of(run_id)["NEXUS_TOKEN"]
        real = {"run_id": run_id, "request_id": run_id, "algorithm": "hold", "token": token}
        settings += "".join(f'"path.{name}" = "{value}"\n' for name, value in real.items())
        settings += '"query.dryRun" = "true"\n'
        flags += rf" --include-path-regex \{{({'|'.join(real)})\}}"  # The rest would repeat the first round.
    (tmp_path / "schemathesis.toml").write_text(settings)

    done = nexus(
        "run",
        f"{server.url}/openapi.json",
        *flags.split(),
        program=NEXUS.with_name("schemathesis"),
        cwd=tmp_path,
        timeout=500,
    )

    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    assert int(re.findall(r"(\d+) generated", done.stdout)[0]) > 400
