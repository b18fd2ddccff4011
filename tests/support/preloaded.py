"""Imported once, by the process that `forked` starts its commands from."""

import gc
import importlib

from nexus.cli import main

LATE_IMPORTS = """
    nexus.server.serve nexus.server.worker nexus.doctor.examination nexus.workers.celery.host
    nexus.store.postgresql celery.worker.worker kombu.transport.redis uvloop httptools rich.console pytest
"""

for name in (*LATE_IMPORTS.split(), *(f"nexus.cli.{module}" for module in main._MODULES.values())):
    importlib.import_module(name)
gc.freeze()
