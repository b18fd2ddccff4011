"""Accepts TCP in one process's network namespace, and forwards it to an address in another's."""

import ctypes
import os
import socket
import sys
import threading
from contextlib import suppress


def pump(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def forward(client, address):
    with client, suppress(OSError), socket.create_connection(address) as target:
        replies = threading.Thread(target=pump, args=(target, client), daemon=True)
        replies.start()
        pump(client, target)
        replies.join()


def enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "setns")


def main(listening_process, address, target_process, port, target):
    host, _, target_port = target.partition(":")
    near, far = (os.open(f"/proc/{pid}/ns/net", os.O_RDONLY) for pid in (listening_process, target_process))
    enter(near)
    server = socket.create_server((address, int(port)))
    enter(far)
    print("listening", flush=True)
    while True:
        threading.Thread(
            target=forward, args=(server.accept()[0], (host, int(target_port))), daemon=True
        ).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
