"""Measures the console's routes on a sweep of a million rows, beside a download of that sweep."""

import argparse
import statistics
from functools import partial
from typing import Any

import sqlalchemy as sa

from benchmarks.support.hosts import HOSTS, Host, Installation
from benchmarks.support.load import LOCAL
from benchmarks.support.measuring import timed
from nexus.store.database import Transaction
from tests.support.manifests import template

BLOCK = 50_000
SMALL = 50_000  # A download is timed on a sweep of this size, and scaled.
ROWS = """
    WITH RECURSIVE each (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM each WHERE n < {last})
    INSERT INTO runs (id, algorithm, stage, queue, rank, configuration_id, content_hash, received_by_host,
        received_at, modified_at, finished_at, has_stored_result, payload_size, payload_body,
        sweep_id, sweep_row)
    SELECT '{sweep}-' || n, 'noop', 'COMPLETED', 'default', 0, '{configuration}', '', '', n, n, n, true, 50,
        {parameters}, '{sweep}', n FROM each
"""
PARAMETERS = """'{"c": ' || (n % 1000) || ', "seed": ' || n || ', "kernel": "kind-' || (n % 7) || '"}'"""
RESULTS = """
    INSERT INTO results (run_seq, content_type, size, body) SELECT seq, 'application/json', 40, {result}
    FROM runs WHERE sweep_id = '{sweep}' AND sweep_row BETWEEN {first} AND {last}
"""
RESULT = """'{"score": 0.' || (sweep_row % 99991 * 7919 % 100003) || ', "n": ' || (sweep_row % 313) || '}'"""
QUERIES = {
    "progress": "sweeps/large",
    "a page": "sweeps/large/table?limit=25",
    "sorted by a number": "sweeps/large/table?limit=25&sort=-result.score",
    "sorted by a text": "sweeps/large/table?limit=25&sort=parameters.kernel",
    "filtered": "sweeps/large/table?limit=25&where=result.score>0.9&where=parameters.kernel=kind-3",
    "a plot": "sweeps/large/plot?x=parameters.c&y=result.score",
    "the count of all runs": "runs/counts",
    "the newest runs": "runs?limit=50",
    "an old hour's runs": "runs?limit=50&since=1970-01-01T01:00&until=1970-01-01T02:00",
}


def add_sweep(site: Installation, sweep: str, rows: int) -> None:
    site.post("sweeps", {"algorithm": "noop", "id": sweep, "rows": rows})
    site.post("runs", {"algorithm": "noop", "dryRun": True})
    as_bytes = ("convert_to({}, 'UTF8')" if site.database.is_postgresql else "CAST({} AS BLOB)").format
    values = {"sweep": sweep, "configuration": site.value("SELECT min(id) FROM configurations")}
    values |= {"parameters": as_bytes(PARAMETERS), "result": as_bytes(RESULT)}
    for first in range(1, rows + 1, BLOCK):
        for statement in (ROWS, RESULTS):
            text = statement.format(first=first, last=min(rows, first + BLOCK - 1), **values)
            site.database.write(Transaction.execute, sa.text(text))


def get(site: Installation, path: str) -> Any:
    return site.server.http.get(f"/api/v1/{path}").raise_for_status()


def read_whole(site: Installation) -> None:
    while get(site, "sweeps/large/table?limit=25").json()["unread"]:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    for name in HOSTS:
        with Host(name) as host, host.install([template("noop")], *LOCAL) as site:
            add_sweep(site, "small", SMALL)
            add_sweep(site, "large", rows)
            if site.database.is_postgresql:
                site.database.write(Transaction.execute, sa.text("ANALYZE runs, results"))
            download = timed(partial(get, site, "results?sweep=small")) * rows / SMALL
            before, first = site.peak_megabytes()[0], timed(partial(get, site, QUERIES["a page"]))
            whole = first + timed(partial(read_whole, site))
            print(f"{name}: the first page after {first:.1f} s, and all rows after {whole:.1f} s")
            growth = site.peak_megabytes()[0] - before
            print(f"  {whole / download:.2f} of a download's time, and {growth:.0f} MB more")
            for what, path in QUERIES.items():
                print(
                    f"  {what}: {statistics.median(timed(partial(get, site, path)) for _ in range(3)):.3f} s"
                )


if __name__ == "__main__":
    main()
