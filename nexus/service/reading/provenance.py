"""Says what runs have run: their code, their requirements and their image."""

from collections.abc import Sequence

from nexus.redaction import without_credentials
from nexus.runs.code import WhatRan, to_show
from nexus.runs.records import Run
from nexus.runtime.context import Context
from nexus.store.queries.outputs import provenance
from nexus.store.queries.outputs.provenance import Ran


def what_ran(context: Context, found: Sequence[Run]) -> list[WhatRan]:
    """For a run that reuses a result, the image and the files are those that made the result."""
    makers = list({run.memo_of or run.id for run in found if run.attempt or run.memo_of})
    ran = context.database.read(provenance.of_runs, makers) if makers else {}
    return [_of_run(context, run, ran.get(run.memo_of or run.id)) for run in found]


def _of_run(context: Context, run: Run, ran: Ran | None) -> WhatRan:
    code = to_show(run.code or (ran.local_version if ran else None))
    function, requirements, image = code.function, [], None
    if context.is_readable(run.configuration_id, run.queue):
        configuration = context.configuration(run.configuration_id)
        function = function or (configuration.is_pooled and configuration.spec.dispatch.function) or None
        requirements = configuration.requirements
        image = (
            configuration.spec.container.reference
            if ran and not (ran.is_local or ran.local_version)
            else None
        )
    # A requirement may be an address with a password in it.
    shown = list(map(without_credentials, requirements))
    return WhatRan(
        function,
        code.sha256,
        code.pickle,
        code.commit,
        code.dirty,
        shown,
        image,
        ran.image_digest if ran else None,
    )
