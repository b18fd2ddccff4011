"""Where a function runs, and what goes with it."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nexus.client.errors import Refused

_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[=\s]+)(\S.*)")
MAX_NESTED_FILES = 10


@dataclass(frozen=True)
class Env:
    """`code` is the folder to ship, or None for none. `requirements` is a list, or a file that has one."""

    template: str = "python"
    code: str | os.PathLike[str] | None = "."
    requirements: Iterable[str] | str | os.PathLike[str] | None = None
    cpu: float | str | None = None
    memory: str | None = None


def requirements_of(env: Env) -> list[str]:
    given = env.requirements or ()
    if isinstance(given, str) and not is_file_name(given):
        given = [given]
    lines = [f"-r {os.fspath(given)}"] if isinstance(given, str | os.PathLike) else given
    found = list(dict.fromkeys(_expanded(lines, Path(), 0)))
    # The same packages in another order need no new installation. Among options the order may matter.
    return found if any(line.startswith("-") for line in found) else sorted(found)


def is_file_name(requirement: str) -> bool:
    return requirement.lower().endswith((".txt", ".in", ".lock")) and not requirement.startswith("-")


def limits_of(env: Env) -> dict[str, str]:
    if env.memory is not None and not re.search("[A-Za-z]", str(env.memory)):
        raise Refused(f"`memory` needs a unit, as in '{env.memory}Mi' or '{env.memory}Gi'.")
    return {name: str(each) for name, each in (("cpu", env.cpu), ("memory", env.memory)) if each is not None}


def _expanded(lines: Iterable[str], folder: Path, depth: int) -> list[str]:
    found = []
    for line in filter(None, (" ".join(_COMMENT.sub("", each).split()) for each in lines)):
        if not (included := _INCLUDE.fullmatch(line)):
            found.append(line)
            continue
        path = folder / included[1]
        if depth > MAX_NESTED_FILES:
            raise Refused(f"The requirements in {path} include each other.")
        try:
            content = path.read_bytes()  # PowerShell's `pip freeze >` writes UTF-16.
            text = content.decode(json.detect_encoding(content))
        except (OSError, UnicodeError) as error:
            raise Refused(f"The requirements cannot be read: {error}") from None
        found += _expanded(re.sub(r"\\\r?\n", " ", text).splitlines(), path.parent, depth + 1)
    return found
