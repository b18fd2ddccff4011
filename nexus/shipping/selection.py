"""Chooses the files of a folder that are shipped."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from nexus.errors import InvalidRequest

MAX_BYTES = 100_000_000
MAX_FILES = 10_000
IGNORE_FILES = (".gitignore", ".nexusignore")

_NEVER = GitIgnoreSpec.from_lines([".*", "__pycache__/", "node_modules/", "*.pyc", "*.ipynb"])
# A folder that has one of these is a virtual environment, a conda environment, or a server's data or backup.
_MARKS = frozenset({"pyvenv.cfg", "conda-meta", "nexus.db", "signing-keys", "backup.json"})
_ADVICE = "List what the code does not need in a .nexusignore file, and pass large inputs as files."

_Rules = list[tuple[str, GitIgnoreSpec]]  # Each comes with the folder to which its patterns are relative.


def shipped_files(folder: Path, left_out: Collection[str] = ()) -> dict[str, os.stat_result]:
    """Return the files by their names within the folder. `left_out` has absolute paths."""
    if not folder.is_dir():
        raise InvalidRequest(f"The code folder {folder} does not exist.")
    if marks := _MARKS.intersection(os.listdir(folder)):  # noqa: PTH208
        raise InvalidRequest(f"{folder} has a {min(marks)}, so it is not a folder of code.")
    root, found, links, size = f"{folder}/", dict[str, os.stat_result](), [], 0
    for entry in _walk(root, _inherited_rules(folder)):
        if entry.is_symlink():
            links.append(entry.path)
        elif entry.path not in left_out:
            size += found.setdefault(entry.path.removeprefix(root), entry.stat()).st_size
            if size > MAX_BYTES or len(found) > MAX_FILES:
                raise _too_large(folder, found)
    # A link could otherwise bring in a hidden file, or one from anywhere on the machine.
    targets = {link.removeprefix(root): os.path.realpath(link).removeprefix(root) for link in links}
    return found | {link: found[target] for link, target in targets.items() if target in found}


def _walk(folder: str, inherited: _Rules) -> Iterator[os.DirEntry[str]]:
    rules = inherited + _rules_in(folder, IGNORE_FILES)
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    if not _MARKS.isdisjoint(entry.name for entry in entries):
        return
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        if _NEVER.match_file(entry.name + "/" * is_folder) or _is_ignored(
            entry.path + "/" * is_folder, rules
        ):
            continue
        if is_folder:
            yield from _walk(f"{entry.path}/", rules)
        elif entry.is_file():
            yield entry


def _is_ignored(path: str, rules: _Rules) -> bool:
    """As in git, the nearest file that has a matching pattern decides."""
    verdicts = (spec.check_file(path.removeprefix(base)).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _inherited_rules(folder: Path) -> _Rules:
    """Return the rules of the repository that the folder is in, from above the folder."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
    if top is None:
        return []
    above = [each for each in reversed(folder.parents) if each.is_relative_to(top)]
    rules = _rules_in(f"{top}/", [".git/info/exclude"])
    rules += (rule for each in above for rule in _rules_in(f"{each}/", IGNORE_FILES))
    # Whoever names an ignored folder as the code wants it shipped.
    return [] if folder != top and _is_ignored(f"{folder}/", rules) else rules


def _rules_in(folder: str, names: Collection[str]) -> _Rules:
    rules = []
    for path in filter(Path.is_file, (Path(folder, name) for name in names)):
        try:
            rules.append((folder, GitIgnoreSpec.from_lines(path.read_text("utf-8-sig").splitlines())))
        except ValueError as error:
            raise InvalidRequest(f"{path} cannot be read: {error}.") from None
    return rules


def _too_large(folder: Path, found: dict[str, os.stat_result]) -> InvalidRequest:
    if len(found) > MAX_FILES:
        crowded = next(reversed(found)).partition("/")[0]
        return InvalidRequest(
            f"The code in {folder} has over {MAX_FILES:,} files, many in {crowded}. {_ADVICE}"
        )
    largest = max(found, key=lambda name: found[name].st_size)
    return InvalidRequest(
        f"The code in {folder} is larger than {MAX_BYTES // 10**6} MB. "
        f"{largest} has {found[largest].st_size / 1e6:,.0f} MB. {_ADVICE}"
    )
