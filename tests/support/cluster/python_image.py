"""Images with nothing but Python: the oldest that runners support, or our own version with pip."""

import re
import shutil
import sys
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.programs import cached, install_conda, run

C_LIBRARIES = "libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1 libresolv.so.2"


def add_c_library(root, *more):
    loader = re.findall(r"/\S*ld-linux\S+", run("ldd", "/bin/sh"))[0]
    libraries = Path(re.findall(r"(/\S*)/libc\.so", run("ldd", "/bin/sh"))[0])
    for path in (Path(loader), *(libraries / name for name in (*C_LIBRARIES.split(), *more))):
        (root / path.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to("/"))


def compile_standard_library(prefix):
    """The bytecode that conda installs is stale, and a pod cannot replace it."""
    run(prefix / "bin/python3", "-m", "compileall", "-q", "-x", "lib2to3|test|idlelib", prefix / "lib")


def oldest_python():
    """The root of the image's first layer. Its `usr/local/bin/python3` also runs on this machine."""

    def install(root):
        (prefix := root / "usr/local").mkdir(parents=True)
        install_conda(prefix, "python=3.9")
        for unused in ("include", "share", "conda-meta", "lib/python3.9/site-packages"):
            shutil.rmtree(prefix / unused)
        compile_standard_library(prefix)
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


def load_stock_image(node):
    """Return the `container` of a template with our own version of Python, and pip."""
    version = "python={}.{}".format(*sys.version_info)

    def install(root):
        (prefix := root / "usr/local").mkdir(parents=True)
        install_conda(prefix, version, "pip", "libstdcxx")
        for unused in ("include", "share", "conda-meta"):
            shutil.rmtree(prefix / unused)
        compile_standard_library(prefix)
        add_c_library(root)

    layers = [cached("stock-image", version, install)]
    node.load_image("localhost/stock:1", layers, User="65534", Env=["LD_LIBRARY_PATH=/usr/local/lib"])
    return {"registry": "localhost", "image": "stock", "versionTag": "1"}


@contextmanager
def package_index(node, *packages):
    """Serve these packages to pods. Yield the variables that lead pip there, and the paths fetched."""
    pins, fetched = Path(__file__).parents[3] / "constraints.txt", []

    def download(folder):
        run(
            sys.executable,
            "-m",
            "pip",
            "download",
            "--only-binary=:all:",
            "-c",
            pins,
            "-d",
            folder,
            *packages,
        )

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            fetched.append(self.path)

    wheels = cached("wheels", repr((packages, pins.read_text(), sys.version)), download)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=wheels)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = node.expose(server.server_port)
        variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"http://{address}/", "PIP_TRUSTED_HOST": address}
        try:
            yield [{"name": name, "value": value} for name, value in variables.items()], fetched
        finally:
            server.shutdown()
