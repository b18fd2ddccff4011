"""Which queues may run a template. Submissions are checked by this, and Secrets are copied by it."""

from collections.abc import Mapping
from typing import Any, Self

from msgspec import Struct

from nexus.templates.needs import has_secrets, needs_of


class Tenant(Struct, frozen=True, omit_defaults=True):
    """Where a queue's Jobs go, and what they may be. It is stored as JSON. An empty list allows all."""

    namespace: str | None = None  # None stands for the installation's own.
    workgroups: tuple[str, ...] = ()
    algorithms: tuple[str, ...] = ()
    shards: tuple[str, ...] = ()  # These are the shards of its workgroups.

    def may_use(self, shard: str) -> bool:
        return not self.workgroups or shard in self.shards


class TemplateTerms(Struct, frozen=True):
    """What decides which queues may run a template."""

    name: str
    queue: str | None
    queues: tuple[str, ...]
    uses_secrets: bool

    @classmethod
    def of(cls, name: str, spec: Mapping[str, Any]) -> Self:
        dispatch = spec.get("dispatch") or {}
        queues = tuple(dispatch.get("queues") or ())
        return cls(name, dispatch.get("queue"), queues, has_secrets(needs_of(spec)))

    def is_tied_to(self, queue: str, tenant: Tenant) -> bool:
        """Return whether the template names the queue, or the queue names the template."""
        return queue == self.queue or queue in self.queues or self.name in tenant.algorithms


def why_barred(template: TemplateTerms, queue: str, tenants: Mapping[str, Tenant]) -> str | None:
    """Return why the queue may not run the template. The reason names no other queue."""
    tenant = tenants[queue]
    if tenant.algorithms and template.name not in tenant.algorithms:
        return "the queue's `algorithms` do not list it"
    if template.queues and queue not in template.queues:
        return "the template's `dispatch.queues` do not list that queue"
    if template.is_tied_to(queue, tenant):
        return None
    fix = "An operator can list the queue in the template's `dispatch.queues`"
    if template.uses_secrets and tenant.namespace:
        return f"its Secrets would be copied to the queue's namespace. {fix}"
    is_anothers = any(
        other.namespace
        and (name == template.queue or (template.uses_secrets and template.is_tied_to(name, other)))
        for name, other in tenants.items()
    )
    return f"it belongs to a queue that has its own namespace. {fix}" if is_anothers else None
