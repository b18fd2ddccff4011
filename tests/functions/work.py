"""Functions for the tests to ship. This folder is the code's, and so they are sent by name."""

import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nexus.client import File, current_run


def square(x):
    if x < 0:
        raise ValueError(f"{x} is negative")
    return x * x


def shout(text: Path):
    Path("loud.txt").write_text(text.read_text().upper())
    return {"name": text.name, "loud": File("loud.txt"), "inode": text.stat().st_ino}


def spoil(text: Path):
    before = text.read_text()
    text.chmod(0o644)
    text.write_text("spoilt")
    return before


def namesakes():
    for folder in "ab":
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "plot.png").write_text(folder)
    Path("empty").touch()
    return [File("a/plot.png"), File("b/plot.png"), File("a/plot.png"), File("empty", name="deep/nothing")]


def numbered(n):
    Path("n.txt").write_text(str(n))
    time.sleep(0.02)
    return File("n.txt")


def copy(data: Path):
    with data.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "copy": File(data, "copy.bin")}


def absent_file():
    return File("never-written.txt")


def resume(die_at=None, fail_at=None, as_file=False):
    saved = current_run().load_checkpoint()
    first = 0 if saved is None else int(saved.read_text() if as_file else saved)
    for step in range(first, 5):
        if step > first and step == die_at:
            os.kill(os.getppid(), 9)
            time.sleep(60)
        if step > first and step == fail_at:
            current_run().fail(f"step {step} diverged")
        Path("state.txt").write_text(str(step + 1))
        current_run().save_checkpoint("state.txt" if as_file else str(step + 1).encode())
    return first


def train(steps, gate=None):
    for step in range(steps):
        current_run().report(progress=(step + 1) / steps, loss=1 / (step + 1), step=step)
    while gate and not Path(gate).exists():
        time.sleep(0.02)
    current_run().report(loss=float("nan"), note="<b>done</b>")


def use(megabytes=0, seconds=0):
    held, until = b"x" * (megabytes << 20), time.process_time() + seconds
    while time.process_time() < until:
        pass
    return len(held)


def hang():
    print("hanging")
    _deep_inside()


def _deep_inside():
    sum(range(10**13))  # This never lets go of the GIL.


def gather():
    found = current_run().inputs()
    return [len(found), [each.read_bytes().decode() if hasattr(each, "download") else each for each in found]]


def total():
    found = current_run().inputs()
    return {
        "sum": sum(found),
        "count": len(found),
        "ends": [found[0], found[-1]],
        "lazy": type(found) is not list,
    }


def flaky(x, marks):
    if x == 1 and not Path(marks, "tried").exists():
        Path(marks, "tried").touch()
        raise OSError("not this time")
    while x == 2 and not Path(marks, "go").exists():
        time.sleep(0.02)
    return x


def needs(module):
    return [__import__(module).VERSION, subprocess.run([sys.executable, "-c", f"import {module}"]).returncode]


def table(rows):
    import pandas

    frame = pandas.DataFrame({"value": [1.5] * rows}, index=range(2020, 2020 + rows))
    return [frame, frame.groupby("value").agg({"value": ["sum"]}), {frame.index.values[0]: 1}]


def litter():
    import matplotlib.pyplot as plt

    found = [Path("left.txt").exists(), Path("data.txt").read_text(), len(plt.get_fignums())]
    Path("left.txt").touch()
    Path("data.txt").write_text("overwritten")
    plt.figure()
    os.chdir("/")
    return found


def from_workers():
    from joblib import Parallel, delayed

    Parallel(2)(delayed(_report)(n) for n in range(4))


def _report(n):
    current_run().report(n=n)


def temporary(rewrite=False):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "out.txt").open("w") as file:
        file.write("unflushed")
        first = File(file.name)
        if not rewrite:
            return first
    Path("again.txt").write_text("1")
    first = File("again.txt")
    Path("again.txt").write_text("22")
    return [first, File("again.txt")]
