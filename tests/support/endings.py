"""Ways to end a run on a `Pipeline` without running its algorithm."""

from nexus.runs import outcomes
from nexus.runs.records import Blob
from nexus.runs.stages import Propagation
from nexus.service.cancel import cancel
from nexus.store.transitions.finish import finish
from nexus.store.transitions.report import REPORT, Report


def succeed(pipeline, run_id, result=b"42"):
    pipeline.context.writer.write(
        REPORT, Report(run_id, outcomes.RESULT_STORED, None, Blob(len(result), result))
    )


def fail(pipeline, run_id):
    pipeline.database.write(finish, {run_id: outcomes.reported("", "it broke", "")})


def cancel_run(pipeline, run_id, propagation=Propagation.BACKGROUND):
    cancel(pipeline.context, run_id, "test", "because", propagation)
