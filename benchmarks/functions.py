"""Measures shipped functions: a Monte Carlo, the time from edit to result, and large files."""

import argparse
import filecmp
import importlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from benchmarks.support.measuring import peak_rss_megabytes, ratios, spread, timed
from benchmarks.support.node import server_on_node
from nexus.client import Client, Env, File
from nexus.client.private import PrivateServer
from tests.support.cluster.control_plane import kubernetes
from tests.support.cluster.python_image import load_stock_image, package_index
from tests.support.manifests import function, template, write_manifests
from tests.support.nexus import NEXUS, Server, clean_environment
from tests.support.programs import run
from tests.support.servers import s3

EXAMPLE = Path(__file__).parents[1] / "examples/functions/monte_carlo.py"
EDITS = 5
GROW = """
import shutil
from nexus.client import File

def grow(data):
    with open(shutil.copyfile(data, "grown.bin"), "ab") as file:
        file.write(b"!")
    return File("grown.bin")
"""


@contextmanager
def project() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        finally:
            PrivateServer(Path(folder)).stop()


def monte_carlo(tasks: int, turns: int) -> None:
    """Nexus is timed with the start of its server, and the pool with that of its workers."""
    ours, theirs = [], []
    for _ in range(turns):
        with project() as folder:
            sys.path.insert(0, str(Path(shutil.copy(EXAMPLE, folder)).parent))
            example = importlib.import_module(EXAMPLE.stem)
            began = time.perf_counter()
            with Client.local(folder) as nexus:
                env = Env(code=folder, requirements=["numpy"])
                sweep = nexus.map(example.count_hits, ({"seed": seed} for seed in range(tasks)), env=env)
                estimate = nexus.submit(example.estimate, after=sweep, env=env).result()
            ours.append(time.perf_counter() - began)
            began = time.perf_counter()
            with ProcessPoolExecutor() as pool:
                hits = sum(pool.map(example.count_hits, range(tasks)))
            theirs.append(time.perf_counter() - began)
            if estimate != 4 * hits / (tasks * example.POINTS):
                raise SystemExit("The two estimates differ.")
            del sys.modules[EXAMPLE.stem], sys.path[0]
    print(f"Seconds for {tasks:,} tasks and a reduce; target: at most 1.25 times a process pool's")
    print(f"  Nexus {spread(ours)}, the pool {spread(theirs)}, ratio {ratios(ours, theirs)}", flush=True)


def edits(title: str, folder: Path, **variables: str) -> None:
    def edit_and_run(number: int) -> None:
        (folder / "model.py").write_text(f"import numpy\n\ndef solve():\n    return numpy.abs({number})\n")
        command = [NEXUS, "run", "model.py:solve", "-r", "numpy", "--wait"]
        if run(*command, cwd=folder, env=clean_environment(**variables)) != str(number):
            raise SystemExit("The result is of older code.")

    first, *later = (timed(lambda number=number: edit_and_run(number)) for number in range(EDITS + 1))  # type: ignore[misc]
    print(
        f"Seconds from an edit to its result, {title}: {spread(later, 2)}; the first run {first:.1f}",
        flush=True,
    )


def edits_on_node(folder: Path) -> None:
    with kubernetes(with_node=True) as cluster, package_index(cluster.node, "numpy") as (variables, _):
        manifest = template(
            "python",
            container=load_stock_image(cluster.node),
            command="python3",
            args=[],
            runtimeEnvironment={"environmentVariables": variables},
            dispatch={"allowedOverrides": ["code"]},
        )
        with server_on_node(cluster, folder, [manifest], "--auth") as server:
            (code := folder / "code").mkdir()
            edits("on a real node (target: 10)", code, NEXUS_URL=server.url, NEXUS_TOKEN=server.sign_in())


def large_file(gigabytes: int, *, is_on_s3: bool) -> None:
    """Send a file to a function, which returns it with one more byte. Download that, and compare."""
    with project() as folder, ExitStack() as stack:
        variables = stack.enter_context(s3()) if is_on_s3 else {}
        (folder / "grow.py").write_text(GROW)
        flags = ["--templates", write_manifests(folder, function("grow", "grow:grow"))]
        flags += ["--object-store-url", "s3://nexus/objects"] * is_on_s3
        with (sent := folder / "sent.bin").open("wb") as file:
            file.writelines(os.urandom(10**6) * 10 for _ in range(100 * gigabytes))
        with (
            Server(folder, *flags, environment=variables, program=NEXUS) as server,
            Client(server.url) as nexus,
        ):
            began = time.perf_counter()
            nexus.submit("grow", {"data": File(sent)}).result().download(folder / "received.bin")
            seconds = time.perf_counter() - began
            processes = [psutil.Process(), psutil.Process(server.process.pid)]
            processes += [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]
            client, *others = (peak_rss_megabytes(each.pid) for each in processes)
        with sent.open("ab") as file:
            file.write(b"!")
        if not filecmp.cmp(sent, folder / "received.bin", shallow=False):
            raise SystemExit("The file that came back is not the right one.")
    print(
        f"{gigabytes} GB in and out on {'S3' if is_on_s3 else 'the folder store'}: {seconds:.0f} s. "
        f"Peak MB: the client {client:.0f}, the server and the runner {[round(each) for each in others]}",
        flush=True,
    )


def main() -> None:
    figures = ["monte-carlo", "edit", "node", "file"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", choices=figures, action="append")
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--gigabytes", type=int, default=6)
    options = parser.parse_args()
    wanted = options.figure or figures
    if "monte-carlo" in wanted:
        monte_carlo(options.tasks, options.turns)
    if "edit" in wanted:
        with project() as folder:
            edits("on a private server (target: 2)", folder)
    if "node" in wanted:
        with project() as folder:
            edits_on_node(folder)
    for is_on_s3 in (False, True) if "file" in wanted else ():
        large_file(options.gigabytes, is_on_s3=is_on_s3)


if __name__ == "__main__":
    main()
