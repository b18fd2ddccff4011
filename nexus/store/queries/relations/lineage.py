"""Finds which runs descend from a run, either as its children or as runs that it submitted."""

from collections.abc import Sequence

import sqlalchemy as sa

from nexus.store.database import Transaction, in_chunks
from nexus.store.schema import runs

_kin = runs.alias("kin")


def family_of(run_id: str) -> sa.Select[str]:
    """Select the ids of the run and of its descendants."""
    family = sa.select(_kin.c.id).where(_kin.c.id == run_id).cte("family", recursive=True)
    is_child = (_kin.c.parent_id == family.c.id) | (_kin.c.spawned_by == family.c.id)
    return sa.select(family.union(sa.select(_kin.c.id).join(family, is_child)).c.id)


def unfinished_descendants(tx: Transaction, run_ids: Sequence[str], limit: int) -> set[str]:
    """Return the runs that a cancel of these would reach, which it does only through parents."""
    found: set[str] = set()
    for chunk in in_chunks(run_ids):
        children = sa.select(_kin.c.id, _kin.c.finished_at)
        tree = children.where(_kin.c.parent_id.in_(chunk)).cte("tree", recursive=True)
        tree = tree.union_all(children.join(tree, _kin.c.parent_id == tree.c.id))
        found.update(
            tx.execute(sa.select(tree.c.id).where(tree.c.finished_at.is_(None)).limit(limit)).scalars()
        )
    return found


def descends_from(tx: Transaction, run_id: str, ancestor_id: str) -> bool:
    """Return whether the run descends from the ancestor.

    The search goes up, since a run has few ancestors and may have very many descendants.
    """
    links = sa.select(_kin.c.parent_id, _kin.c.spawned_by)
    line = links.where(_kin.c.id == run_id).cte("line", recursive=True)
    line = line.union(links.join(line, (_kin.c.id == line.c.parent_id) | (_kin.c.id == line.c.spawned_by)))
    is_found = (line.c.parent_id == ancestor_id) | (line.c.spawned_by == ancestor_id)
    return tx.execute(sa.select(line).where(is_found).limit(1)).first() is not None
