"""Turns a function and its `Env` into the fields of a request, and the files that those refer to.

A function that the runner can import from the shipped folder, or from a package, is sent by its name. Any
other, as from a script or a notebook, is pickled.
"""

import inspect
import json
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from importlib.resources import files
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from nexus.client.errors import Refused
from nexus.client.functions.env import Env, limits_of, requirements_of
from nexus.client.keys import digest_of
from nexus.client.uploads import Uploads
from nexus.errors import InvalidRequest
from nexus.runner.code import pickles
from nexus.runner.code.versions import commit_of
from nexus.runner.data.files import is_file
from nexus.runs.code import EXECUTOR_FUNCTION
from nexus.shipping.archive import Archive, archive_of

_PYTHON = "{}.{}".format(*sys.version_info)
_by_value_lock = threading.Lock()


class Shipment:
    """One state of the code's folder. Files that go as parameters, or are `left_out`, are no part of it."""

    def __init__(self, env: Env, uploads: Uploads, left_out: Collection[str] = ()) -> None:
        self._env = env
        self._uploads = uploads
        self._folder = None if env.code is None else Path(env.code).expanduser().resolve()
        self._names: Collection[str] = ()
        self._code: dict[str, Any] = {}
        if self._folder:
            others = {str(Path(path).resolve()) for path in (*uploads.digests, *left_out)}
            try:
                archive = archive_of(self._folder, others)
            except InvalidRequest as error:
                raise Refused(str(error)) from None
            self._names = archive.names
            self._code = {"sha256": uploads.add_archive(archive), **commit_of(str(self._folder))}

    def of_function(self, function: Callable[..., object]) -> dict[str, Any]:
        inner = _unwrapped(function)
        module = sys.modules.get(getattr(inner, "__module__", None) or "")
        own_name = getattr(inner, "__qualname__", type(inner).__name__)
        name = f"{module.__name__ if module else '__main__'}:{own_name}"
        paths = self._import_paths(module)
        if module and self._can_import(module) and _named(module, own_name) is function:
            return self._fields(function=name, paths=paths)
        sources: dict[str, list[str]] = {}
        try:
            with self.pickling(function):
                pickled = pickles.dumps(function, _refuse_files, partial(_note_source, sources))
        except (pickle.PicklingError, TypeError, RecursionError) as error:
            raise Refused(
                f"{name} cannot be sent, because of something that it uses from outside itself: {error}. "
                "Make that inside the function, or pass it as a parameter."
            ) from None
        return self._fields(function=name, paths=paths, **self._pickle(pickled, sources))

    def of_file(self, path: Path, name: str) -> dict[str, Any]:
        """Return the request's fields for a function in a file.

        The file is not imported here, so its requirements need not be installed here.
        """
        if not (relative := self._shipped_name(path)):
            raise Refused(f"{path} is hidden, is ignored or is outside {self._folder}, so it is not shipped.")
        packages = Path(relative).parent
        while packages.name and str(packages / "__init__.py") in self._names:
            packages = packages.parent
        module = ".".join(Path(relative).relative_to(packages).with_suffix("").parts).removesuffix(
            ".__init__"
        )
        if "." in path.stem or module.partition(".")[0] in sys.stdlib_module_names:
            raise Refused(
                f"{path.name} cannot be imported: its name has a dot, or is that of a standard module."
            )
        paths = [str(each) for each in (packages, Path("src")) if each.name and self._has_folder(str(each))]
        return self._fields(function=f"{module}:{name}", paths=list(dict.fromkeys(paths)))

    def of_pickled_calls(self, first: Callable[..., object]) -> dict[str, Any]:
        paths = self._import_paths(inspect.getmodule(_unwrapped(first)))
        return self._fields(function=EXECUTOR_FUNCTION, paths=paths, **self._pickle(pickle.dumps(None), {}))

    @contextmanager
    def pickling(self, function: Callable[..., object]) -> Iterator[None]:
        """If the runner cannot import the function's module, pickle what that module defines."""
        import cloudpickle

        module = inspect.getmodule(_unwrapped(function))
        with _by_value_lock:
            is_ours = module and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
            if not (module and is_ours) or self._can_import(module):
                yield
                return
            cloudpickle.register_pickle_by_value(module)
            try:
                yield
            finally:
                cloudpickle.unregister_pickle_by_value(module)

    def _fields(self, **code: object) -> dict[str, Any]:
        fields = {
            "algorithm": self._env.template,
            "code": self._code | {name: each for name, each in code.items() if each},
        }
        requirements = requirements_of(self._env)
        return fields | {"requirements": requirements} if requirements else fields

    def _pickle(self, function: bytes, sources: dict[str, list[str]]) -> dict[str, str]:
        library = {
            f"cloudpickle/{each.name}": each.read_bytes()
            for each in files("cloudpickle").iterdir()
            if each.name.endswith(".py")
        }
        archive = Archive(
            library | {pickles.FUNCTION: function, pickles.SOURCES: json.dumps(sources).encode()}
        )
        return {"pickle": self._uploads.add_archive(archive), "python": _PYTHON}

    def _can_import(self, module: ModuleType) -> bool:
        if module.__name__ in ("__main__", "__mp_main__"):
            return False
        if not (file := getattr(module, "__file__", None)):
            return module.__name__ in sys.builtin_module_names
        is_installed = file.startswith(sysconfig.get_path("stdlib")) or "-packages/" in file
        return is_installed or self._root_of(module) is not None

    def _import_paths(self, module: ModuleType | None) -> list[str]:
        """Return the shipped folders from which this process imports."""
        roots = [Path(each).resolve() for each in sys.path]
        roots += filter(None, [self._root_of(module)])
        inside = (
            str(each.relative_to(self._folder))
            for each in roots
            if self._folder and each.is_relative_to(self._folder)
        )
        return list(filter(self._has_folder, dict.fromkeys(inside)))

    def _root_of(self, module: ModuleType | None) -> Path | None:
        """Return the folder from which the module is imported, if that and the module are both shipped."""
        if not (
            module
            and self._folder
            and (name := self._shipped_name(Path(getattr(module, "__file__", None) or "")))
        ):
            return None
        depth = module.__name__.count(".") + (Path(name).stem == "__init__")
        return self._folder / Path(name).parents[depth] if depth < len(Path(name).parents) else None

    def _has_folder(self, name: str) -> bool:
        return any(each.startswith(f"{name}/") for each in self._names)

    def _shipped_name(self, path: Path) -> str | None:
        name = str(path.parent.resolve() / path.name).removeprefix(f"{self._folder}/")
        return name if name in self._names else None


def with_limits(fields: dict[str, Any], env: Env) -> dict[str, Any]:
    """Return the request's fields with the `Env`'s CPU and memory."""
    if not (limits := limits_of(env)):
        return fields
    overrides = fields.get("customConfiguration", {})
    resources = overrides.get("computeResources", {})
    resources = resources | {"limits": resources.get("limits", {}) | limits}
    return fields | {"customConfiguration": overrides | {"computeResources": resources}}


def version_in(fields: dict[str, Any]) -> str | None:
    """Return text that changes whenever the request's code or requirements do."""
    if not (code := fields.get("code")):
        return None
    return digest_of({"of": [code.get("sha256"), code.get("pickle"), fields.get("requirements")]})


def _unwrapped(function: Callable[..., object]) -> Callable[..., object]:
    return _unwrapped(function.func) if isinstance(function, partial) else function


def _named(module: ModuleType, name: str) -> object:
    return reduce(lambda found, part: getattr(found, part, None), name.split("."), module)  # type: ignore[arg-type,return-value]


def _note_source(sources: dict[str, list[str]], code: CodeType) -> str:
    """Keep a function's lines for tracebacks, and return its file's name. No other line is sent."""
    known = sources.setdefault(name := Path(code.co_filename).name, [])
    with suppress(OSError):
        lines, first = inspect.getsourcelines(code)
        known += ["\n"] * (first - 1 - len(known))
        known[first - 1 : first - 1 + len(lines)] = lines
    return name


def _refuse_files(value: object) -> None:
    if is_file(value):
        raise TypeError(f"{value!r} is not among its parameters")
