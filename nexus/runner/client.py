"""Stands in for `nexus.client` where Nexus is not installed.

A file that submits a function often defines it too, so its imports must work on the runner.
"""

from __future__ import annotations

import sys
from types import ModuleType, SimpleNamespace
from typing import NoReturn

from .current import CurrentRun, current_run
from .data.files import File

__all__ = ["CurrentRun", "File", "current_run"]

Env = SimpleNamespace


class _Absent(type):
    def __getattr__(cls, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"`{cls.__name__}` needs Nexus to be installed in the image. If it is not meant to be used here, "
            'put that part of the file under `if __name__ == "__main__":`.'
        )


def __getattr__(name: str) -> type:
    if not name[0].isupper():
        raise AttributeError(name)
    return _Absent(name, (Exception,), {})  # Some of the names are of errors, which an `except` may name.


def offer() -> None:
    import importlib.util

    installed = importlib.util.find_spec("nexus")
    if not (installed and installed.origin):
        package = sys.modules["nexus"] = ModuleType("nexus")
        package.client = sys.modules["nexus.client"] = sys.modules[__name__]  # type: ignore[attr-defined]
