"""Starts one peer with two workers, measures it, and prints the figures as JSON.

It runs in the peers' own environment, and in a network namespace that has only loopback.
"""

import fcntl
import importlib
import json
import socket
import struct
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks.runners import workloads
from benchmarks.runners.workloads import WORKERS

FUNCTIONS = {each.__name__: each for each in (workloads.trivial, workloads.spin, workloads.nap)}
REDIS = "redis://127.0.0.1:6379"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def celery_app() -> Any:
    app = importlib.import_module("celery").Celery("peer", broker=REDIS, backend=REDIS)
    for name, function in FUNCTIONS.items():
        app.task(name=name)(function)
    return app


def _ray(stack: ExitStack) -> workloads.Map:
    ray = importlib.import_module("ray")
    ray.init(num_cpus=WORKERS, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    stack.callback(ray.shutdown)
    remote = {name: ray.remote(function) for name, function in FUNCTIONS.items()}
    return lambda name, arguments: ray.get([remote[name].remote(each) for each in arguments])


def _dask(stack: ExitStack) -> workloads.Map:
    options = {"n_workers": WORKERS, "threads_per_worker": 1, "dashboard_address": None}
    client = stack.enter_context(importlib.import_module("distributed").Client(**options))
    return lambda name, arguments: client.gather(client.map(FUNCTIONS[name], arguments, pure=False))


def _celery(stack: ExitStack) -> workloads.Map:
    start = f"from {__spec__.name} import celery_app; celery_app().worker_main(['worker', '-c', '2'])"
    for command in ([sys.argv[3], "--save", ""], [sys.executable, "-c", start]):
        stack.callback(stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL)).terminate)
    app = celery_app()
    app.connection().ensure_connection()
    return lambda name, arguments: [each.get() for each in [app.tasks[name].delay(x) for x in arguments]]


def _process_pool(stack: ExitStack) -> workloads.Map:
    pool = stack.enter_context(ProcessPoolExecutor(WORKERS))
    return lambda name, arguments: list(pool.map(FUNCTIONS[name], arguments))


def _call_one(map_all: workloads.Map, argument: float) -> object:
    return map_all("trivial", [argument])


def main() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    start = {"Ray": _ray, "Dask": _dask, "Celery": _celery, "process pool": _process_pool}[sys.argv[1]]
    with ExitStack() as stack:
        map_all = start(stack)
        figures = workloads.measure(map_all, partial(_call_one, map_all), int(sys.argv[2]), sys.argv[4:])
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
