"""Finds the caller to whom one of this installation's tokens belongs."""

import threading
from contextlib import suppress

from nexus.access import tokens as api_tokens
from nexus.access.rights import Caller, inherited
from nexus.errors import Forbidden, Unauthenticated, Unavailable
from nexus.runtime.context import Context
from nexus.service.attempts.reports import attempt_has_ended
from nexus.store.queries import runs
from nexus.store.queries.fleet import tokens


def caller_of_api_token(context: Context, text: str) -> Caller:
    token = context.database.read(tokens.find, api_tokens.digest_of(text))
    if token is None:
        raise Unauthenticated("The token is not one that this installation has issued.")
    if lapse := token.lapse(context.database.clock()):
        raise Unauthenticated(f"The token {lapse}.")
    if (token.used_at or 0) < context.database.clock() - api_tokens.USE_PRECISION_SECONDS:
        # Nobody waits for this, so that a database which takes no writes can still be read.
        threading.Thread(target=_note_use, args=(context, token.id), name="token", daemon=True).start()
    return token.caller


def _note_use(context: Context, token_id: str) -> None:
    with suppress(Unavailable):
        context.write_together(tokens.note_use, token_id)


def caller_of_attempt_token(context: Context, token: str) -> Caller:
    """An attempt acts for its run's submitter, and only while it is the run's live attempt."""
    try:
        attempt = context.credentials.attempt_of_token(token)
    except Forbidden as error:
        raise Unauthenticated(str(error)) from None
    run = context.database.read(runs.get, attempt.run_id)
    if run is None or not run.is_live(attempt):
        raise attempt_has_ended(attempt)
    return Caller(run.submitted_by, inherited(run.delegated_grants), attempt)
