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

# The command reads these variables itself, and only if their names are in capitals.
_OF_THE_COMMAND = ("CONFIG", "URL", "TOKEN")
# Upstream's variables start with `NEXUS__`. Kubernetes sets the others for a Service named `nexus…`.
_OF_UPSTREAM_OR_A_SERVICE = re.compile(r"_.*|(.*_)?(SERVICE_(HOST|PORT.*)|PORT_\d+_.*)")
_PREFIX = "NEXUS_"


def unknown_variables(settings: Collection[str]) -> list[str]:
    """Describe each `NEXUS_…` variable that nothing reads, without its value, which may be a secret."""
    if os.environ.get("NEXUS_RUN_ID"):  # An algorithm that starts a server passes its run's variables on.
        return []
    known = [name.upper() for name in settings]
    warnings = []
    for variable in sorted(os.environ):
        name = variable.upper().removeprefix(_PREFIX)
        is_port_of_service = f"{variable.removesuffix('_PORT')}_SERVICE_HOST" in os.environ
        if (
            variable.upper().startswith(_PREFIX)
            and name not in known
            and variable.removeprefix(_PREFIX) not in _OF_THE_COMMAND
            and not (is_port_of_service or _OF_UPSTREAM_OR_A_SERVICE.fullmatch(name))
        ):
            shown = re.split(r"\W", variable)[0]  # With a colon in place of `=`, a name swallows its value.
            nearest = get_close_matches(
                shown.upper().removeprefix(_PREFIX), [*known, *_OF_THE_COMMAND], n=1, cutoff=0.66
            )
            hint = f" Did you mean {_PREFIX}{nearest[0]}?" if nearest else ""
            warnings.append(f"{shown} is not a setting, and is ignored.{hint}")
    return warnings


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
