"""A page of a sweep's table, and the points of a plot."""

import json
import re
from collections.abc import Sequence

import numpy as np

from nexus.errors import InvalidRequest
from nexus.runs.files import FileKind
from nexus.runs.text.causes import gist_of
from nexus.runtime.context import Context
from nexus.service.reading.links import file_link
from nexus.service.sweep_table.cells import cells_of
from nexus.service.sweep_table.columns import Tables, as_given
from nexus.service.sweep_table.models import (
    Plot,
    PlotPoint,
    TableColumn,
    TableImage,
    TablePage,
    TableRow,
    Wanted,
)
from nexus.service.sweep_table.selecting import in_order, matching, require_column
from nexus.store.database import Transaction
from nexus.store.queries import runs
from nexus.store.queries.outputs import files

MAX_POINTS = 2000
MAX_CATEGORIES = 100
MAX_IMAGES = 4
MAX_IMAGE_BYTES = 20 * 10**6

_IMAGE = re.compile(r".*\.(png|jpe?g|gif|webp|svg)", re.IGNORECASE)
_KINDS = ("scheduledTime", "parameters", "result")


def page_of_table(
    context: Context, tables: Tables, wanted: Wanted, sort: str, offset: int, limit: int
) -> TablePage:
    with tables.open(wanted.sweep, wanted.reader) as table:
        found = matching(table, wanted.conditions, wanted.statuses)
        ordered = in_order(table, found, sort.removeprefix("-"), is_descending=sort.startswith("-"))
        seqs = table.whole("seqs")[ordered[offset : offset + limit]].tolist()
        names = sorted(table.names, key=lambda name: _KINDS.index(name.partition(".")[0]))
        columns = [TableColumn(name, table.has_numbers(name)) for name in names]
        has_more, unread = any(each.has_more_columns for each in table.blocks), table.unread_rows
    return TablePage(
        columns, has_more, context.database.read(_rows, context, seqs, set(names)), len(found), unread
    )


def plot_of(context: Context, tables: Tables, wanted: Wanted, x: str, y: str) -> Plot:
    with tables.open(wanted.sweep, wanted.reader) as table:
        for name in (x, y):
            require_column(table, name)
        found = matching(table, wanted.conditions, wanted.statuses)
        across, up, texts = table.numbers(x), table.numbers(y), table.texts(x)
        rows, seqs, unread = table.whole("rows"), table.whole("seqs"), table.unread_rows
    has_x = np.isfinite(across) if texts is None else np.isfinite(across) | (texts != "")
    found = found[(has_x & np.isfinite(up))[found]]
    shown = found
    if len(found) > MAX_POINTS:
        # An even stride could meet the same values of a grid every time.
        sample = np.random.default_rng(0).choice(found, MAX_POINTS, replace=False)
        axes = [up, across] if texts is None else [up]
        shown = np.unique(
            [*sample, *(found[pick(axis[found])] for axis in axes for pick in (np.argmin, np.argmax))]
        )
    labels: list[float | str] = across[shown].tolist()
    if texts is not None:
        labels = [
            as_given(text) if text else f"{number:.15g}"
            for text, number in zip(texts[shown].tolist(), labels, strict=True)
        ]
        if len(set(labels)) > MAX_CATEGORIES:
            raise InvalidRequest(
                f"Column {x} has more than {MAX_CATEGORIES} different texts. Filter the rows."
            )
    ids = context.database.read(runs.ids_of, seqs[shown].tolist())
    points = zip(labels, up[shown].tolist(), rows[shown].tolist(), seqs[shown].tolist(), strict=True)
    return Plot(
        [PlotPoint(x, y, row, ids[seq]) for x, y, row, seq in points if seq in ids], len(found), unread
    )


def _rows(tx: Transaction, context: Context, seqs: Sequence[int], names: set[str]) -> list[TableRow]:
    by_seq = runs.ids_of(tx, seqs)
    ids = [by_seq[seq] for seq in seqs if seq in by_seq]
    by_id, payloads, results = runs.get_many(tx, ids), runs.payloads_of(tx, ids), runs.results_of(tx, ids)
    rows = []
    for run in (by_id[each] for each in ids if each in by_id and each in payloads):
        payload, result = payloads[run.id], results.get(run.id)
        cells = cells_of(
            run.scheduled_time,
            payload.body,
            result.body if result else None,
            result.content_type if result else None,
            is_exact=True,
        )
        outputs = [
            each
            for each in (files.of_run(tx, run) if run.stage.is_final else ())
            if each.kind is FileKind.OUTPUT
        ]
        images = [each for each in outputs if _IMAGE.fullmatch(each.name) and each.size <= MAX_IMAGE_BYTES]
        rows.append(
            TableRow(
                run.sweep_row or 0,
                run.id,
                run.stage,
                run.status,
                {
                    name: json.dumps(value) if isinstance(value, float) else str(value)
                    for name, value in cells.items()
                    if name in names
                },
                bool(payload.key or (result and result.key)),
                gist_of(run.failure_cause, run.failure_details, run.failure_kind) or None,
                [TableImage(each.name, file_link(context, run, each)) for each in images[:MAX_IMAGES]],
            )
        )
    return rows
