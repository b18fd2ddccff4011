"""An image that has nothing but the oldest Python that runners support, and some modules in /app."""

import re
import shutil
import tempfile
from pathlib import Path

from tests.support.programs import cached, install_conda, run

C_LIBRARIES = "libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1 libresolv.so.2"


def add_c_library(root):
    loader = re.findall(r"/\S*ld-linux\S+", run("ldd", "/bin/sh"))[0]
    libraries = Path(re.findall(r"(/\S*)/libc\.so", run("ldd", "/bin/sh"))[0])
    for path in (Path(loader), *(libraries / name for name in C_LIBRARIES.split())):
        (root / path.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to("/"))


def oldest_python():
    """The root of the image's first layer. Its `usr/local/bin/python3` also runs on this machine."""

    def install(root):
        (prefix := root / "usr/local").mkdir(parents=True)
        install_conda(prefix, "python=3.9")
        for unused in ("include", "share", "conda-meta", "lib/python3.9/site-packages"):
            shutil.rmtree(prefix / unused)
        run(prefix / "bin/python3", "-m", "compileall", "-q", "-x", "lib2to3|test", prefix / "lib/python3.9")
        add_c_library(root)

    return cached("python-image", "python=3.9", install)


def load_python_image(node, *modules):
    """Return the `container` of a template that uses it."""
    with tempfile.TemporaryDirectory() as top:
        Path(top).chmod(0o755)
        Path(top, "app").mkdir()
        for module in modules:
            shutil.copy(module, Path(top, "app"))
        node.load_image(
            "localhost/python:local", [oldest_python(), Path(top)], WorkingDir="/app", User="65534"
        )
    return {"registry": "localhost", "image": "python", "versionTag": "local"}
