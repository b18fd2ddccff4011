"""Gives each run on a runner the variables that it would have had as a Job.

Libraries such as joblib keep their worker processes from one run to the next, with the variables of the run
that started them. So the current token is also kept in a file, where those processes find it.
"""

from __future__ import annotations

import os

from .variables import SCRATCH_FOLDER

TOKEN_FILE = "NEXUS_TOKEN_FILE"
TOKEN_BYTES = 256


def open_token_file() -> int:
    os.makedirs(folder := os.environ[SCRATCH_FOLDER], exist_ok=True)
    os.environ[TOKEN_FILE] = path = os.path.join(folder, "token")
    return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)


def announce(token_file: int, token: str) -> None:
    os.pwrite(token_file, token.encode().ljust(TOKEN_BYTES), 0)
    _adopt(token)


def refresh() -> None:
    if path := os.environ.get(TOKEN_FILE):
        with open(path) as file:
            if (token := file.read().strip()) and token != os.environ.get("NEXUS_TOKEN"):
                _adopt(token)


def _adopt(token: str) -> None:
    environ, address = os.environ, f"{os.environ['NEXUS_URL']}/attempts/{token}"
    _, _, environ["NEXUS_RUN_ID"], environ["NEXUS_ATTEMPT"], _ = token.split(".")
    environ["NEXUS_TOKEN"] = token
    environ["NEXUS_PAYLOAD_URL"] = f"{address}/payload"
    environ["NEXUS_RESULT_URL"] = f"{address}/result"
    environ["NEXUS_FILES_URL"] = f"{address}/files"
    environ["NEXUS_CHECKPOINT_URL"] = f"{address}/checkpoint"
    environ["NEXUS_REPORT_URL"] = f"{address}/reports"
