"""Alembic migrations, for SQLite and PostgreSQL alike. `nexus migrate` runs them."""
