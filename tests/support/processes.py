"""Starting, awaiting and ending the tests' own processes."""

import fcntl
import os
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# A port is free for a moment before its server binds it, and again while that server restarts. So the ports
# lie below those that the kernel hands out, and all test processes take them in turn from one counter.
PORTS = range(12_000, 30_000)
PORT_COUNTER = Path(tempfile.gettempdir(), f"nexus-test-ports-{os.getuid()}")


def free_ports(count):
    with PORT_COUNTER.open("a+") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        counter.seek(0)
        turn, ports = int(counter.read() or 0), []
        while len(ports) < count:
            turn += 1
            with suppress(OSError), socket.create_server(("127.0.0.1", PORTS[turn % len(PORTS)])) as probe:
                ports.append(probe.getsockname()[1])
        counter.truncate(0)
        counter.write(str(turn))
    return ports


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def eventually(condition, seconds=30, what=None):
    """Return the first true value of `condition()`."""
    give_up, pause = time.monotonic() + seconds, 0.01
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise TimeoutError(f"After {seconds} s, still waiting for {what or condition}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


class Daemons:
    """Processes that log to one folder and end together."""

    def __init__(self, folder, **options):
        self.folder = Path(folder)
        self._options = options
        self._processes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes.values()):
            process.kill()
            process.wait()

    def start(self, name, *command, **options):
        with (self.folder / f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._options | options,
            )
        return self._processes[name]

    def pid(self, name):
        return self._processes[name].pid

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_for(self, what, is_ready):
        def check():
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise RuntimeError(f"{name} exited:\n{self.log(name)[-3000:]}")
            with suppress(OSError):
                return is_ready()

        return eventually(check, 120, what)
