"""Reads the `--config` file, and notices variables that are meant as settings but are none."""

import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nexus.errors import SetupError, suggest
from nexus.templates.documents import discreet_fault_of, load


def read_config(path: Path, known: Collection[str]) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        is_toml = path.suffix == ".toml"
        document = tomllib.loads(content.decode("utf-8-sig")) if is_toml else load(content) or {}
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise SetupError(f"Cannot read --config {path}: {error}") from None
    except Exception as error:
        fault = discreet_fault_of(error)
        raise SetupError(f"Cannot read --config {path}: {': '.join(filter(None, fault))}.") from None
    if not isinstance(document, dict):
        raise SetupError(f"--config {path} must be a mapping of settings to values.")
    values = {str(key).replace("-", "_"): value for key, value in document.items()}
    for key in values.keys() - set(known):
        name = re.split(r"[:=\s]", key)[0]  # Without a space after its colon, a key swallows its value.
        raise SetupError(f"--config {path}: there is no setting '{name}'.{suggest(name, known)}")
    return values
