"""The random walk with checkpoints, outputs and reports, and with runs that come after a sweep."""

import asyncio
import hashlib
from contextlib import suppress

import msgspec
import sqlalchemy as sa

from nexus.access.rights import ANYONE
from nexus.errors import Forbidden
from nexus.runs.files import FileKind
from nexus.runs.stages import Stage
from nexus.service import files, sweeps
from nexus.service.attempts import progress
from nexus.service.submit.intake import Batch, Submission
from tests.walk.machine import Machine

UNUSED = sa.text("SELECT sha256 FROM contents WHERE sha256 NOT IN (SELECT sha256 FROM files)")


class FilesMachine(Machine):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.checkpoints, self.followers = {}, set()
        wanted = sweeps.Wanted("stays", "grid", None, 2, None, None, None, None, False)
        sweep = sweeps.start_or_resume(self.pipeline.context, self.pipeline.catalog.snapshot, ANYONE, wanted)
        self.sweep_rows = self.pipeline.intake.submit_all(
            Batch([Submission("stays", msgspec.Raw(b"{}"))] * 2, sweep)
        )
        self.accepted += self.sweep_rows
        self.after |= dict.fromkeys(self.sweep_rows, ())

    def weights(self):
        return super().weights() | {self.save: 6, self.follow_sweep: 0.5, self.retry: 2}

    def follow_sweep(self):
        run_id = asyncio.run(self.pipeline.submitting("stays", after=("grid",), despite_failures=True))
        self.accepted.append(run_id)
        self.after[run_id] = ()
        self.followers.add(run_id)

    def save(self):
        """Few contents are shared by many runs, so that they often lose their last reference."""
        if not (attempt := self._some(self._unblocked)):
            return
        context, before = self.pipeline.context, self.pipeline.run(attempt.run_id)
        kind, content = (
            self.random.choice([FileKind.CHECKPOINT, FileKind.OUTPUT, None]),
            b"%d" % self.random.randrange(4),
        )
        is_heard = False
        with suppress(Forbidden):
            if kind:
                files.receive_from_attempt(context, attempt, kind, "state", None, [content])
            else:
                progress.receive_reports(context, attempt, [{"progress": 1}], None)
            is_heard = True
        assert is_heard == (before.is_live(attempt) and not before.stage.is_final), (
            "the wrong attempt was heard"
        )
        if is_heard and kind is FileKind.CHECKPOINT:
            self.checkpoints[attempt.run_id] = hashlib.sha256(content).hexdigest()
            self.seen["checkpoints"] += 1

    def step(self):
        super().step()
        context, run_of = self.pipeline.context, self.pipeline.run
        for run in map(run_of, list(self.checkpoints)):
            if run.retried_by and run.stage is not Stage.COMPLETED:
                self.checkpoints.setdefault(run.retried_by, self.checkpoints[run.id])
            found = files.files_of(context, run)
            assert [each.sha256 for each in found if each.kind is FileKind.CHECKPOINT] == [
                self.checkpoints[run.id]
            ]
            for each in found:
                assert context.objects.has(files.content_of(context, run, each.sha256).key), "a file was lost"
        assert not context.database.read(lambda tx: tx.execute(UNUSED).all()), (
            "a content outlived its last file"
        )
        if any(run_of(each).attempt for each in self.followers):
            assert all(run_of(each).stage.is_final for each in self.sweep_rows), (
                "a run started before its sweep's end"
            )
