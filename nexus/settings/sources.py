"""Reads the `--config` file, and notices variables that are meant as settings but are none."""

import os
import re
import tomllib
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from nexus.errors import SetupError, suggest
from nexus.templates.documents import discreet_fault_of, load

# The command reads the first four. Upstream's have two underscores, and Kubernetes sets the rest.
_OF_OTHERS = re.compile(r"NEXUS_(CONFIG|URL|TOKEN|TOKEN_FILE|_.*|(.*_)?(SERVICE_(HOST|PORT.*)|PORT_\d+_.*))")


def unknown_variables(known: Collection[str]) -> list[str]:
    """Describe each `NEXUS_…` variable that nothing reads, without its value, which may be a secret."""
    if "NEXUS_RUN_ID" in os.environ:  # An algorithm that starts a server passes its run's variables on.
        return []
    given = {name.upper() for name in os.environ if name.upper().startswith("NEXUS_")}
    services = {name.removesuffix("_SERVICE_HOST") for name in given if name.endswith("_SERVICE_HOST")}
    unknown = given - {*(f"NEXUS_{name.upper()}" for name in known), *(f"{name}_PORT" for name in services)}
    return [
        f"{name} is not a setting, and is ignored. The nearest is NEXUS_{_nearest(name, known)}."
        for name in sorted(unknown)
        if not _OF_OTHERS.fullmatch(name)
    ]


def _nearest(variable: str, known: Collection[str]) -> str:
    return get_close_matches(variable.removeprefix("NEXUS_").lower(), known, n=1, cutoff=0)[0].upper()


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
