"""Imported once, by the process that `forked` starts its commands from."""

import gc
import importlib
from functools import cache

import typer
from fastapi.routing import iter_route_contexts

from nexus import outgoing
from nexus.api import app
from nexus.cli import main
from nexus.store import migrate
from tests.support.timings import scale_pauses

LATE_IMPORTS = """
    nexus.server.serve nexus.server.worker nexus.doctor.examination nexus.workers.celery.host
    nexus.store.postgresql celery.worker.worker kombu.transport.redis uvloop httptools rich.console pytest
    nexus.service.sweep_table.views
"""

for name in LATE_IMPORTS.split():
    importlib.import_module(name)
# The routes hold no state, and analysing their parameters is a third of a server's start.
app.create_routes = cache(app.create_routes)
list(iter_route_contexts(app.create_routes().routes))
# The same goes for the commands and their flags.
typer.main.get_group = cache(typer.main.get_group)
for module in set(main._MODULES.values()):
    typer.main.get_group(importlib.import_module(f"nexus.cli.{module}").commands)
# These read the migrations and the machine's certificate authorities, and keep what they found.
migrate._head()
outgoing._tls()
scale_pauses()
gc.freeze()
