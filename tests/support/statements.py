"""Records SQL statements, so that a test can count them."""

import threading
from contextlib import contextmanager

import pytest
import sqlalchemy as sa


@contextmanager
def statements():
    """Record each statement that any engine of this process executes."""

    def note(_connection, _cursor, statement, *_):
        seen.append(statement)

    seen = []
    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)


@contextmanager
def writes(database):
    """Record the statements of each write that the database is asked for."""
    seen, current = [], threading.local()

    def recording(write):
        def record(*arguments):
            seen.append(statements := [])
            current.statements = statements
            try:
                return write(*arguments)
            finally:
                del current.statements

        return record

    def note(_connection, _cursor, statement, *_):
        if not statement.startswith("BEGIN"):
            getattr(current, "statements", []).append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "write_autocommitting"):
            patch.setattr(database, name, recording(getattr(database, name)))
        try:
            yield seen
        finally:
            sa.event.remove(sa.Engine, "before_cursor_execute", note)
