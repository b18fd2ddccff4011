"""Alembic runs this module, inside the locked transaction that `nexus.store.migrate` has opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
