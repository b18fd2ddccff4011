"""An image of the project's wheel, made without Docker, with the Dockerfile's user and command."""

import json
import re
import shutil
import sys
from pathlib import Path

from tests.support.cluster.python_image import add_c_library, compile_standard_library
from tests.support.programs import cached, install_conda, run

ROOT = Path(__file__).parents[2]
# Wheels such as NumPy's expect these of the system. The Dockerfile's base has them, since apt needs them too.
DEBIAN_LIBRARIES = ["libstdc++.so.6", "libgcc_s.so.1", "libz.so.1"]
UV = [sys.executable, "-m", "uv"]


def final_stage():
    """The Dockerfile's instructions by keyword, without those that build."""
    text = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    return dict(re.findall(r"^(ENV|USER|WORKDIR|ENTRYPOINT|CMD) (.*)", text, re.MULTILINE))


def build_wheel(folder):
    """From just the files that the Dockerfile copies."""
    source = folder / "source"
    source.mkdir()
    for line in re.findall(r"^COPY (.*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        for name in line.split():
            assert f"!{name}\n" in (ROOT / ".dockerignore").read_text()
            run("cp", "-a", ROOT / name, source)
    run(*UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def load_nexus_image(node, name, folder):
    """Return its layers."""
    wheel, constraints = build_wheel(folder), ROOT / "constraints.txt"

    (extras,) = re.findall(r"'\.(\[.*\])'", (ROOT / "Dockerfile").read_text())

    def install(root):
        prefix = root / "usr/local"
        prefix.mkdir(parents=True)
        install_conda(prefix, "python=3.11")
        compile_standard_library(prefix)
        into = ["--python", prefix / "bin/python", "--link-mode=copy"]
        run(*UV, "pip", "install", *into, "--compile-bytecode", "-c", constraints, f"{wheel}{extras}")
        run(*UV, "pip", "uninstall", *into[:2], "nexus-runs")
        for unused in ("include", "share", "conda-meta"):
            shutil.rmtree(prefix / unused)
        add_c_library(root)

    base = cached(
        "nexus-image", extras + constraints.read_text() + (ROOT / "pyproject.toml").read_text(), install
    )
    (top := folder / "top").mkdir()
    into = ["--python", base / "usr/local/bin/python", "--prefix", top / "usr/local", "--link-mode=copy"]
    run(*UV, "pip", "install", *into, "--no-deps", "--compile-bytecode", wheel)
    command = top / "usr/local/bin/nexus"
    command.write_text("#!/usr/local/bin/python\n" + command.read_text().partition("\n")[2])
    (top / "etc/ssl/certs").mkdir(parents=True)  # The S3 client does not start without any authority.
    shutil.copy(base / "usr/local/ssl/cacert.pem", top / "etc/ssl/certs/ca-certificates.crt")
    add_c_library(top, *DEBIAN_LIBRARIES)
    return load_layers(node, name, [base, node.add_busybox(top)])


def load_layers(node, name, layers, folder=None):
    stage = final_stage()
    node.load_image(
        name,
        layers,
        Env=stage["ENV"].split(),
        User=stage["USER"],
        WorkingDir=folder or stage["WORKDIR"],
        Entrypoint=json.loads(stage["ENTRYPOINT"]),
        Cmd=json.loads(stage["CMD"]),
    )
    return layers
