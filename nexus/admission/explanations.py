"""From the compact form in which a decision is stored, to each shard's verdicts."""

from nexus.admission.assigner import Explanation
from nexus.placement.score_cache import Appraisal
from nexus.runs.placements import FilterVerdict, Refusal, Score, ShardVerdict


def verdicts_of(explanation: Explanation, chosen: str | None) -> list[ShardVerdict]:
    verdicts = [_verdict(explanation, each, each.shard == chosen) for each in explanation.appraisals]
    return sorted(verdicts, key=lambda each: (not each.chosen, not each.fits, -(each.total or 0), each.name))


def _verdict(explanation: Explanation, appraisal: Appraisal, is_chosen: bool) -> ShardVerdict:
    filters = [
        FilterVerdict(
            name,
            [
                Refusal(reason, count if appraisal.nodes else None)
                for by, reason, count in appraisal.rejections
                if by == name
            ],
            name in appraisal.skipped,
        )
        for name in explanation.filters
    ]
    while not appraisal.best and filters and not filters[-1].refusals:  # No node was left to show to these.
        filters.pop()
    return ShardVerdict(
        appraisal.shard,
        is_chosen,
        bool(appraisal.best),
        appraisal.nodes,
        appraisal.best if appraisal.is_sure and appraisal.nodes else None,
        filters,
        [
            Score(name, score, weight, name in appraisal.skipped)
            for (name, weight), score in zip(explanation.scorers, appraisal.scores, strict=False)
        ],
        appraisal.total if appraisal.best else None,
    )
