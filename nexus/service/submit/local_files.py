"""The files that a template's command would use on a local shard, and their versions.

A version includes the file's change time, so it never comes back. If two submissions see the same version,
the file was therefore not edited at any time between them, not even while the first run was going on.
"""

import ast
import hashlib
import json
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path

from nexus.runner.code.versions import version_of
from nexus.shards.local.process_spec import default_path
from nexus.templates.configuration import Configuration

MAX_FOLDER_ENTRIES = 1000
MAX_WORKING_FOLDERS = 10
# A small file is also read, since two quick edits can fall within one tick of a file system's clock.
MAX_READ_BYTES = 1 << 20
COMMIT_SECONDS = 2  # While no file changes, git is asked for the commit only this often.

_VARIABLE = re.compile(r"\$+[({]?(\w+)[)}]?")
_REDIRECTED_OUTPUT = re.compile(r"""(?<![-=])>>?\s*(?:"[^"]*"|'[^']*'|[^\s;&|)]+)""")
_WORD = re.compile(r"""[^\s"'`=,:;&|<>()\[\]{}]+""")


def file_versions(configuration: Configuration) -> dict[str, str | None]:
    """Return each file's version, or None if it cannot be told.

    The keys are paths, relative to the template's folder for files in there.
    """
    if configuration.ships_code:  # Its runs have a copy of their files, whose digest stands for them.
        return {}
    folder = Path(configuration.folder or Path.cwd())
    variables = {
        str(each.get("name")): str(each["value"])
        for each in configuration.spec.runtime_environment.environment_variables
        if "value" in each
    }
    command = [
        _VARIABLE.sub(lambda match: variables.get(match[1], match[0]), argument)
        for argument in (*configuration.spec.command_words, *configuration.spec.args)
    ]
    words = [word for argument in command for word in _words(argument)]
    entered = dict.fromkeys(folder / target for word, target in pairwise(words) if word == "cd")
    bases = [folder, *islice(entered, MAX_WORKING_FOLDERS)]
    modules = [name for word, name in pairwise(words) if word == "-m"]
    if function := configuration.spec.dispatch.function:
        modules.append(function.partition(":")[0])
    named = [base / word for base in bases for word in dict.fromkeys(words) if base / word not in bases]
    named += (path for base in bases for name in modules for path in _module_files(base, f"{name}.__main__"))
    # Python looks for modules beside the script, or with `-m` in the working folder.
    roots = {*bases, *(path.parent for path in named if path.suffix == ".py")}
    versions = _with_imports(named, roots, folder)
    found = {str(path).removeprefix(f"{folder}/"): version for path, version in versions.items()}
    return found | _program(command[0], variables.get("PATH", default_path()))


def content_version(configuration: Configuration) -> str | None:
    """Return the `Version` of those files as JSON, or None if the command uses none."""
    folder = configuration.folder or str(Path.cwd())
    files = tuple(each for each in file_versions(configuration).items() if Path(folder, each[0]).is_file())
    return _content_version(folder, files, int(time.monotonic() / COMMIT_SECONDS)) if files else None


@lru_cache(maxsize=256)
def _content_version(folder: str, files: tuple[tuple[str, str | None], ...], period: int) -> str:
    return json.dumps(version_of(folder, [name for name, _ in files]))


def _words(argument: str) -> list[str]:
    """Return whatever may be a path in an argument, which may be `--flag=PATH` or a whole shell script."""
    text = _REDIRECTED_OUTPUT.sub(" ", argument)
    words = [argument, argument.partition("=")[2], *_WORD.findall(text)]
    with suppress(ValueError):  # An argument whose quotes do not pair up is not a shell script.
        words += (word for word in shlex.split(text) if " " in word)
    return [word for word in words if word]


def _with_imports(pending: list[Path], roots: set[Path], folder: Path) -> dict[Path, str | None]:
    versions: dict[Path, str | None] = {}
    while pending:
        if (path := pending.pop()) in versions:
            continue
        try:
            # Unlike the methods of `Path`, these two functions give False for a word that is too long to be a
            # path.
            if os.path.isfile(path):  # noqa: PTH113
                version = versions[path] = _file_version(path)
                for level, name in _imports(path, version) if path.suffix == ".py" else ():
                    bases = path.parents[level - 1 : level] if level else roots
                    pending += (each for base in bases for each in _module_files(base, name))
            # `.` and `/` hold much besides the algorithm's inputs, such as the server's own data.
            elif os.path.isdir(path) and not folder.resolve().is_relative_to(path.resolve()):  # noqa: PTH112
                versions[path] = _folder_version(path)
        except OSError:
            versions[path] = None
    return versions


def _file_version(path: Path) -> str:
    is_small = 0 < path.stat().st_size <= MAX_READ_BYTES
    links = [each.lstat().st_ctime_ns for each in (path, *path.parents) if each.is_symlink()]
    return _digest(_stamp(path), links, hashlib.blake2b(path.read_bytes() if is_small else b"").digest())


def _folder_version(path: Path) -> str | None:
    entries = list(islice(_entries(path), MAX_FOLDER_ENTRIES + 1))
    if len(entries) > MAX_FOLDER_ENTRIES:
        return None
    return _digest([(str(each), _stamp(each)) for each in sorted(entries) if not each.is_dir()])


def _entries(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.name not in (".git", "__pycache__"):
            yield entry
            if entry.is_dir():
                yield from _entries(entry)


def _program(name: str, search_path: str) -> dict[str, str | None]:
    """Return the version of a program on the PATH.

    It goes by size and modification time, which are the same in each container of an image.
    """
    if "/" in name or not (found := shutil.which(name, path=search_path)):
        return {}
    status = Path(found).stat()
    return {f"the program {name}": _digest(status.st_size, status.st_mtime_ns)}


@lru_cache(maxsize=1024)
def _imports(path: Path, version: str) -> list[tuple[int, str]]:
    """Return the modules that a Python file may import, each with its number of leading dots.

    `version` only keys the cache.
    """
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError, RecursionError):
        return []
    return [
        (node.level, f"{node.module or ''}.{alias.name}")
        if isinstance(node, ast.ImportFrom)
        else (0, alias.name)
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]


def _module_files(root: Path, module: str) -> Iterator[Path]:
    """Yield the files that importing a module such as `a.b` may run, whether or not they exist."""
    for name in filter(str.isidentifier, module.split(".")):
        yield from (root / f"{name}.py", root / name / "__init__.py")
        root /= name


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _digest(*facts: object) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=12).hexdigest()
