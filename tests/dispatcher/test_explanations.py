"""What is stored of a placement decision, as `nexus why` shows it."""

import msgspec

from nexus.admission.capacity import Cordon
from nexus.api.views.why import why_of
from nexus.cli.connection import Connection
from nexus.cli.user.why import why
from nexus.store.queries.fleet import shards as shard_queries


def test_why_gives_details_for_five_shards_and_counts_the_others(pipeline, monkeypatch, capsys):
    for name in "abcdef":
        pipeline.add_shard(name, 1)
        pipeline.database.write(shard_queries.set_cordon, name, Cordon())
    run_id = pipeline.submit()
    pipeline.schedule()
    answer = msgspec.json.encode(why_of(pipeline.run(run_id), pipeline.why(run_id)))
    monkeypatch.setattr(Connection, "call", lambda *_: answer)
    capsys.readouterr()

    why(run_id)

    said = capsys.readouterr().out
    assert (said.count("Shard local was chosen"), said.count("was ruled out")) == (1, 4)
    assert said.endswith("Other shards, by the reason they were not chosen:\n  2  the shard is cordoned\n")
