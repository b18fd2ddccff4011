"""Installs a list of requirements into a virtual environment, once.

A local shard keeps its environments on disk. A pod's disk goes with the pod, so the server keeps a copy.
"""

from __future__ import annotations

import glob
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

from .. import variables
from ..data import cache
from ..errors import CannotLoad

KEPT_SECONDS = 30 * 86_400

_READY = "ready"


def activate() -> str:
    """Put the environment first on the PATH, and return its Python."""
    requirements = json.loads(os.environ.pop(variables.REQUIREMENTS))
    libraries = [
        path for path in sys.path if path.endswith(("site-packages", "dist-packages")) and os.path.isdir(path)
    ]
    # The environment has only what the image lacks, so it is good for as long as the image's packages are.
    installed = [sorted(glob.glob(f"{glob.escape(path)}/*.dist-info")) for path in libraries]
    facts = requirements, sys.version, sys.prefix, os.uname().machine, installed
    key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
    folder, is_in_pod = (
        os.path.join(cache.folder("environments"), key),
        variables.SHARED_FOLDER not in os.environ,
    )
    with cache.locked(key):
        if not os.path.exists(ready := os.path.join(folder, _READY)):
            _drop_unused()
            shutil.rmtree(folder, ignore_errors=True)
            if not (is_in_pod and _fetch(folder, key)):
                _install(folder, requirements, libraries)
                if is_in_pod:
                    _store(folder, key)
        with open(ready, "w"):
            os.utime(ready)
    os.environ["PATH"] = os.pathsep.join([f"{folder}/bin", *os.get_exec_path()])
    return f"{folder}/bin/python"


def _install(folder: str, requirements: list[str], libraries: list[str]) -> None:
    import venv

    print(f"Installing the requirements: {', '.join(requirements)}")
    venv.create(folder, symlinks=True)
    (packages,) = glob.glob(f"{glob.escape(folder)}/lib/*/site-packages")
    with open(os.path.join(packages, "image.pth"), "w") as paths:
        paths.writelines(f"import site; site.addsitedir({path!a})\n" for path in libraries)
    with open(listing := os.path.join(folder, "requirements.txt"), "w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in requirements)
    python = f"{folder}/bin/python"
    # pip goes first, because it sees what the image has already, and uv would download that again.
    if not importlib.util.find_spec("pip") and (uv := shutil.which("uv")):
        return _run(uv, "pip", "install", "--no-cache", "--python", python, "-r", listing)
    if not importlib.util.find_spec("pip"):
        _run(python, "-m", "ensurepip")
    # Modules are compiled as they are imported, except by a runner that watches files for edits.
    compiles = "NEXUS_FUNCTION" in os.environ and variables.SHIPS_CODE not in os.environ
    return _run(
        python, "-m", "pip", "install", "--no-input", "-r", listing, *["--no-compile"] * (not compiles)
    )


def _run(*command: str) -> None:
    scratch, said = cache.scratch("install"), []
    quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore", "PIP_USER": "0"}
    if variables.SHARED_FOLDER not in os.environ:
        quiet["PIP_NO_CACHE_DIR"] = "1"
    with subprocess.Popen(
        command,
        cwd=scratch,
        env={**os.environ, **quiet, "TMPDIR": scratch},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            print(line, end="")
            said.append(line.strip())
    if process.returncode:
        last = next((line for line in reversed(said) if line.lower().startswith("error")), "".join(said[-1:]))
        raise CannotLoad(f"The requirements cannot be installed: {last.removeprefix('ERROR: ')}")


def _fetch(folder: str, key: str) -> bool:
    import tarfile

    from ..calls import Refused, call_patiently
    from ..data.inputs import stored_file

    try:
        sha256 = json.loads(call_patiently("GET", f"{variables.attempt_url()}/environments/{key}")[0])[
            "sha256"
        ]
        path = stored_file(sha256, "environment.tar", f"?environment={key}").download(
            cache.scratch("install")
        )
    except Refused:
        return False
    print("The requirements were installed before, and are unpacked.")
    with tarfile.open(path) as archive:
        archive.extraction_filter = lambda member, _: member  # Its Python is a link out of the folder.
        archive.extractall(folder)
    os.unlink(path)
    return True


def _store(folder: str, key: str) -> None:
    from ..calls import Refused
    from ..data.outputs import upload

    path = shutil.make_archive(os.path.join(cache.scratch("install"), "environment"), "tar", folder)
    try:
        upload(f"environments/{key}", path)
    except Refused as refusal:
        print(f"The next runner will have to install the requirements again. {refusal}")
    os.unlink(path)


def _drop_unused() -> None:
    for ready in glob.glob(f"{glob.escape(cache.folder('environments'))}/*/{_READY}"):
        with suppress(FileNotFoundError):
            if os.path.getmtime(ready) < time.time() - KEPT_SECONDS:
                os.unlink(ready)
                shutil.rmtree(os.path.dirname(ready), ignore_errors=True)
