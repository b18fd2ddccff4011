"""Starts the command of a Job whose template ships code or has requirements."""

from __future__ import annotations

import json
import os
import sys

from .. import bundle, variables
from ..errors import CannotLoad
from .folder import Folder


def main() -> None:
    command = sys.argv[2:]
    del os.environ[bundle.VARIABLE]
    try:
        if variables.REQUIREMENTS in os.environ:
            from .environment import activate

            python = activate()
            command[0] = python if os.path.basename(command[0]).startswith("python") else command[0]
        if variables.CODE in os.environ:
            Folder(json.loads(os.environ.pop(variables.CODE)))
        sys.stdout.flush()
        os.execvp(command[0], command)
    except CannotLoad as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{command[0]} cannot be started: {error}")
