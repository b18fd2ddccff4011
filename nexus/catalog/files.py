"""Reading manifests from files."""

import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import yaml

from nexus.catalog.manifests import Entry, read_manifest
from nexus.templates.models import API_GROUP

SUFFIXES = (".yaml", ".yml", ".json")
MAX_FILE_BYTES = 4 << 20


class _Loader(yaml.SafeLoader):
    """Reads as kubectl does: a date stays text, and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def manifest_files(folder: Path) -> Iterator[Path]:
    """At any depth, leaving out what is hidden, and links that lead to no file."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            path = Path(parent, name)
            if name.lower().endswith(SUFFIXES) and not name.startswith(".") and os.path.isfile(path):  # noqa: PTH113
                yield path


def read_file(path: Path) -> list[Entry]:
    """Documents of other kinds are passed over: the folder may hold an algorithm's own files too."""
    source = str(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if path.suffix.lower() == ".json":
            if API_GROUP.encode() not in content:
                return []
            content = content.replace(b"\t", b" ")  # JSON is YAML, except that it may be indented with tabs.
        if len(content) > MAX_FILE_BYTES:
            return [Entry.unreadable(source, "", f"is larger than {MAX_FILE_BYTES >> 20} MiB")]
        documents = list(yaml.load_all(content, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else ""
        return [Entry.unreadable(source, line, ", ".join(filter(None, (error.context, error.problem))))]
    except RecursionError:
        return [Entry.unreadable(source, "", "is nested too deeply")]
    except Exception as error:  # A tag such as `!!bool maybe` raises whatever its constructor does.
        return [Entry.unreadable(source, "", f"{type(error).__name__}: {error}".partition("\n")[0])]
    folder = str(path.absolute().parent)
    return [read_manifest(manifest, source, "forbid", folder) for manifest in _ours(documents)]


def _ours(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        is_list = isinstance(document, dict) and isinstance(document.get("items"), list)
        for item in document["items"] if is_list else [document]:
            # Either mark is enough, so that a slip in the other is reported and not passed over.
            if isinstance(item, dict) and (
                str(item.get("kind")).lower().startswith("nexusalgorithm")
                or str(item.get("apiVersion")).startswith(API_GROUP)
            ):
                yield item
