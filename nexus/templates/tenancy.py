"""Which queues may run a template. Submissions are checked by this, and Secrets are copied by it."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from msgspec import Struct

from nexus.templates.needs import has_secrets, needs_of

Spec = Mapping[str, Any]


class Tenant(Struct, frozen=True, omit_defaults=True):
    """Where a queue's Jobs go, and what they may be. It is stored as JSON. An empty list allows all."""

    namespace: str | None = None  # None stands for the installation's own.
    workgroups: tuple[str, ...] = ()
    algorithms: tuple[str, ...] = ()
    shards: tuple[str, ...] = ()  # These are the shards of its workgroups.
    is_retired: bool = False  # A deleted queue gets nothing new, but its templates stay its own.

    def may_use(self, shard: str) -> bool:
        return not self.is_retired and (not self.workgroups or shard in self.shards)

    def workgroup_for(self, named: str | None) -> str | None:
        """Return the workgroup of a run whose template or request names this one, or none."""
        return named or next(iter(self.workgroups), None)

    def allows(self, workgroup: str | None) -> bool:
        return not self.workgroups or workgroup in self.workgroups


class TemplateTerms(Struct, frozen=True):
    """What decides which queues may run a template."""

    name: str
    queue: str | None
    queues: tuple[str, ...]
    has_own_secrets: bool
    workgroup_with_secrets: str | None  # This is the template's workgroup, if its `podTemplate` has Secrets.

    @classmethod
    def of(cls, name: str, spec: Spec, find_workgroup: Callable[[str], Spec]) -> Self:
        dispatch, workgroup = spec.get("dispatch") or {}, (spec.get("workgroupRef") or {}).get("name")
        return cls(
            name,
            dispatch.get("queue"),
            tuple(dispatch.get("queues") or ()),
            has_secrets(needs_of(spec)),
            workgroup if workgroup and has_secrets(needs_of(find_workgroup(workgroup))) else None,
        )

    def brings_secrets_to(self, tenant: Tenant) -> bool:
        """A queue that lists a workgroup has that workgroup's Secrets anyway."""
        return self.has_own_secrets or self.workgroup_with_secrets not in (None, *tenant.workgroups)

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
    brings_secrets = template.brings_secrets_to(tenant)
    if brings_secrets and tenant.namespace:
        return f"its Secrets would be copied to the queue's namespace. {fix}"

    def is_owner(name: str, other: Tenant) -> bool:
        has_them = template.is_tied_to(name, other) or template.workgroup_with_secrets in other.workgroups
        return name == template.queue or (brings_secrets and has_them)

    is_anothers = any(other.namespace and is_owner(name, other) for name, other in tenants.items())
    return f"it belongs to a queue that has its own namespace. {fix}" if is_anothers else None
