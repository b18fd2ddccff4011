"""Finds the programs that tests need, or installs them once into a cache outside the checkout."""

import asyncio
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# The cache is outside the home folder. Under root, PostgreSQL runs as another user, who has to read it.
CACHE = Path(os.environ.get("TEST_PROGRAMS_DIR") or f"/var/tmp/nexus-test-programs-{os.getuid()}")


def cached(name, recipe, install):
    """Return the folder that `install` has filled. A changed `recipe` gets a new folder."""
    CACHE.mkdir(mode=0o755, parents=True, exist_ok=True)
    if CACHE.stat().st_uid != os.getuid():
        raise PermissionError(f"{CACHE} belongs to another user; set TEST_PROGRAMS_DIR.")
    folder = CACHE / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            install(folder)
            (folder / ".complete").touch()
    return folder


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{done.args} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def conda(name, *packages):
    """Return the `bin` folder of an environment with these conda-forge packages."""

    def install(folder):
        try:
            install_conda(folder, *packages)
        except RuntimeError as error:
            pytest.skip(f"cannot install {' '.join(packages)} on this machine: {str(error).splitlines()[-1]}")

    return cached(name, " ".join(packages), install) / "bin"


def install_conda(folder, *packages):
    run(sys.executable, __file__, folder, *packages)


def find_or_install(program, package, also_in=()):
    found = shutil.which(program, path=os.pathsep.join([*map(str, also_in), os.environ["PATH"]]))
    return Path(found).resolve() if found else conda(program, package) / program


def debian(name, *packages, with_dependencies=False):
    """Return a folder with these packages unpacked. They are not installed, so no service starts."""
    if not shutil.which("apt-get"):
        pytest.skip(f"{packages[0]} comes from Debian's packages, and there is no apt-get")

    def unpack(folder):
        with tempfile.TemporaryDirectory() as scratch:
            apt = ["apt-get", "-o", f"Dir::State::Lists={scratch}", "-o", f"Dir::Cache={scratch}"]
            run(*apt, "update")
            if with_dependencies:  # Only the dependencies that the machine lacks are fetched.
                plan = run(*apt, "install", "--simulate", "--no-install-recommends", *packages)
                wanted = {*packages, *re.findall(r"^Inst (\S+)", plan, re.MULTILINE)}
            run(*apt, "download", *(wanted if with_dependencies else packages), cwd=scratch)
            for package in Path(scratch).glob("*.deb"):
                run("dpkg", "-x", package, folder)

    return cached(name, " ".join(packages), unpack)


def sdk_python(pins="requirements.txt"):
    """Return an interpreter that has the official SDK, and nothing of ours."""
    requirements = Path(__file__).parents[1] / "sdk" / pins
    python = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
    if python is None or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip("the official SDK needs Python 3.11 exactly, and there is none on the PATH")
    return environment_with("sdk", requirements, python) / "python"


def environment_with(name, requirements, python=sys.executable):
    """Return the `bin` folder of a virtual environment for a program whose pins differ from ours."""

    def install(folder):
        run(python, "-m", "venv", "--without-pip", folder)
        uv_pip = [sys.executable, "-m", "uv", "pip", "install", "--compile-bytecode"]
        run(*uv_pip, "--python", folder / "bin/python", "-r", requirements)

    return cached(name, requirements.read_text() + os.path.realpath(python), install) / "bin"


async def _install_from_conda_forge(folder, packages):
    import rattler

    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":  # The installer has its own process, so that its threads end with it.
    asyncio.run(_install_from_conda_forge(sys.argv[1], sys.argv[2:]))
    os._exit(0)
