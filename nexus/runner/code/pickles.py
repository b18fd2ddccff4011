"""Functions, arguments and values that travel as pickles. The server never opens one.

A pickled function comes in a zip file, with its source and a copy of the cloudpickle that wrote it.
"""

from __future__ import annotations

import base64
import importlib
import io
import json
import linecache
import os
import pickle
import sys
import zipfile
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from ..data.files import File, is_file
from ..errors import CannotLoad

FUNCTION, SOURCES, EXCEPTION = "function.pickle", "sources.json", "exception.pickle"
MAX_INLINE_BYTES = 1 << 20


def load(code: dict[str, Any]) -> Callable[..., object] | None:
    """Import the zip file's cloudpickle, and return its function if it has one."""
    from ..data.inputs import stored_file

    ours = "{}.{}".format(*sys.version_info)
    if (theirs := code.get("python", ours)) != ours:
        raise CannotLoad(
            f"The function was sent from Python {theirs}, and the template has Python {ours}. Use the same "
            "version on both sides, or move the function to a module, which is sent as source."
        )
    sys.path.insert(0, path := os.fspath(stored_file(code["pickle"], "function.zip")))
    try:
        importlib.import_module("cloudpickle")
    finally:
        sys.path.remove(path)
    with zipfile.ZipFile(path) as archive:
        for name, lines in json.loads(archive.read(SOURCES)).items():  # Tracebacks show these lines.
            linecache.cache[name] = len(lines), None, lines, name
        function: Callable[..., object] | None = pickle.loads(archive.read(FUNCTION))
    return None if function is None else partial(_call_as_main, function)


def _call_as_main(function: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
    """Call the function, with a script's globals copied to `__main__`.

    `pickle` and `multiprocessing` look there for a script's functions and classes.
    """
    inner = getattr(function, "func", function)
    if getattr(inner, "__module__", None) == "__main__":
        main = vars(sys.modules["__main__"])
        main.update({getattr(inner, "__name__", "_"): inner, **getattr(inner, "__globals__", {})})
    return function(*arguments, **keywords)


def pack(value: object, spill: Callable[[bytes], File]) -> dict[str, Any]:
    """Return the value in types that JSON can hold. `spill` puts a large pickle in a file."""
    found: list[object] = []

    def number_of_file(each: object) -> int | None:
        if not is_file(each):
            return None
        found.append(each)
        return len(found) - 1

    body = dumps(value, number_of_file)
    return {
        "pickled": spill(body) if len(body) > MAX_INLINE_BYTES else base64.b64encode(body).decode(),
        "files": found,
    }


def dumps(
    value: object, persistent_id: Callable[[object], object], file_of: Callable[[CodeType], str] | None = None
) -> bytes:
    """Pickle the value with cloudpickle.

    cloudpickle drops the names of functions' files, which tracebacks need. `file_of` gives new ones.
    """
    base = importlib.import_module("cloudpickle").Pickler

    def reduce_code(code: CodeType) -> object:
        rebuild, parts = base.dispatch_table[CodeType](code)
        name = file_of(code) if file_of else os.path.basename(code.co_filename)
        return rebuild, tuple(
            name if each in (code.co_filename, "<dynamic-code>") else each for each in parts
        )

    table = ChainMap({CodeType: reduce_code}, base.dispatch_table)
    kind = type("Pickler", (base,), {"persistent_id": staticmethod(persistent_id), "dispatch_table": table})
    kind(body := io.BytesIO()).dump(value)
    return body.getvalue()


def unpack(pickled: Any, files: list[object]) -> Any:
    kind = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(files.__getitem__)})
    return kind(
        io.BytesIO(base64.b64decode(pickled) if isinstance(pickled, str) else pickled.read_bytes())
    ).load()


def execute(pickled: Any, files: list[object]) -> dict[str, Any]:
    """Make an Executor's call. Its exception fails the run, and is kept among the run's files."""
    from ..data.outputs import Outputs

    function, arguments, keywords = unpack(pickled, files)
    try:
        value = _call_as_main(function, *arguments, **keywords)
    except Exception as error:
        with suppress(Exception):  # Without the pickle, the caller gets the run's failure.
            Outputs().reference_to(_saved(dumps(error, lambda _: None), EXCEPTION))
        raise
    return pack(value, lambda body: _saved(body, "value.pickle"))


def _saved(body: bytes, name: str) -> File:
    from ..data import cache
    from ..variables import RUN_FILES

    with open(path := os.path.join(cache.scratch(RUN_FILES), name), "wb") as file:
        file.write(body)
    return File(path)
