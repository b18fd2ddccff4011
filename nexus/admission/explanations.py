"""Expands a stored placement decision into the filters' verdicts and the scores that `why` shows."""

from nexus.admission.assigner import Explanation
from nexus.placement.score_cache import ShardScore
from nexus.runs.text.placements import FilterVerdict, Refusal, Score, ShardVerdict


def verdicts_of(explanation: Explanation, chosen: str | None) -> list[ShardVerdict]:
    verdicts = [_verdict(explanation, each, each.shard == chosen) for each in explanation.shard_scores]
    return sorted(verdicts, key=lambda each: (not each.chosen, not each.fits, -(each.total or 0), each.name))


def _verdict(explanation: Explanation, shard_score: ShardScore, is_chosen: bool) -> ShardVerdict:
    filters = [
        FilterVerdict(
            name,
            [
                Refusal(reason, count if shard_score.nodes else None)
                for by, reason, count in shard_score.rejections
                if by == name
            ],
            name in shard_score.skipped,
        )
        for name in explanation.filters
    ]
    # The filters after the one that rejected the last node were never called, so they are not listed.
    while not shard_score.best and filters and not filters[-1].refusals:
        filters.pop()
    return ShardVerdict(
        shard_score.shard,
        is_chosen,
        bool(shard_score.best),
        shard_score.nodes,
        shard_score.best if shard_score.is_sure and shard_score.nodes else None,
        filters,
        [
            Score(name, score, weight, name in shard_score.skipped)
            for (name, weight), score in zip(explanation.scorers, shard_score.scores, strict=False)
        ],
        shard_score.total if shard_score.best else None,
    )
