"""Packs this package into one environment variable, and starts it from there.

A runner thus needs no download and no writable disk, and is always of the same release as its launcher.
"""

from __future__ import annotations

import base64
import importlib
import sys
import zlib
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType

VARIABLE = "NEXUS_RUNNER_SOURCE"
PACKAGE = "nexus_runner"
# The working folder is taken off the path, or a scientist's `queue.py` would replace the standard one.
BOOTSTRAP = (
    "import sys; sys.path[:] = filter(None, sys.path); import base64, os, zlib; "
    f"exec(zlib.decompress(base64.b64decode(os.environ['{VARIABLE}'])), {{}})"
)


@cache
def packed() -> str:
    from pathlib import Path

    folder = Path(__file__).parent
    sources = {
        ".".join((PACKAGE, *path.relative_to(folder).with_suffix("").parts)): path.read_text("utf-8")
        for path in sorted(folder.rglob("*.py"))
    }
    program = f"{sources[f'{PACKAGE}.bundle']}\nstart({sources!r})"
    return base64.b64encode(zlib.compress(program.encode(), 9)).decode()


def arguments(*words: str) -> list[str]:
    """Return the arguments that start a module of this package in another Python, with our flags."""
    import subprocess

    return [*subprocess._args_from_interpreter_flags(), "-c", BOOTSTRAP, *words]  # type: ignore[attr-defined]


def start(sources: dict[str, str]) -> None:
    """Call `main` in the module that the first argument names."""
    sys.meta_path.append(_Importer(sources))
    importlib.import_module(f"{PACKAGE}.{sys.argv[1]}").main()


class _Importer:
    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_package = f"{name}.__init__" in self._sources
        if not (is_package or name in self._sources):
            return None
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        source = self._sources.get(name) or self._sources[f"{name}.__init__"]
        exec(compile(source, f"<{name}>", "exec"), vars(module))
