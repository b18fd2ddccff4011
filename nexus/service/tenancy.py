"""Which templates a caller may run in a queue, and so may know of."""

from collections.abc import Collection, Mapping

from nexus.access.rights import Caller, Role
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.templates.tenancy import TemplateTerms, Tenant, why_barred


def why_refused(
    caller: Caller, template: TemplateTerms, queue: str, tenants: Mapping[str, Tenant]
) -> str | None:
    """Return why the caller may not run the template in a queue in which it has rights."""
    if why := why_barred(template, queue, tenants):
        return why
    tenant = tenants[queue]
    if template.queue and template.brings_secrets_to(tenant) and not template.is_tied_to(queue, tenant):
        is_named = any(template.name in grant.algorithms for grant in caller.grants)
        if not (is_named or caller.holds(Role.VIEWER, template.name, template.queue)):
            return "it uses the Secrets of another queue. An operator can list yours in its `dispatch.queues`"
    return None


def visible_templates(
    caller: Caller, snapshot: CatalogSnapshot, tenants: Mapping[str, Tenant]
) -> Collection[str] | None:
    """Return the templates that the caller may know of, or None if it has no limits."""
    if caller.holds_everywhere(Role.VIEWER):
        return None
    return {name for name in snapshot.templates if may_see(caller, snapshot.terms[name], tenants)}


def may_see(caller: Caller, template: TemplateTerms, tenants: Mapping[str, Tenant]) -> bool:
    for grant in caller.grants:
        if grant.covers(template.name, None) and (
            not grant.queues
            or any(
                not why_refused(caller, template, queue, tenants)
                for queue in grant.queues
                if queue in tenants
            )
        ):
            return True
    return False


def usual_queue(
    caller: Caller, template: TemplateTerms, tenants: Mapping[str, Tenant], otherwise: str
) -> str:
    """Return the queue of a run whose request and template name none.

    It is `otherwise`, unless that is closed to the run and exactly one other queue is open to it. A caller
    who has only one queue gets that in any case, and so hears why it is closed.
    """

    def is_own(queue: str) -> bool:
        return queue in tenants and caller.holds(Role.SUBMITTER, template.name, queue)

    if is_own(otherwise) and not why_refused(caller, template, otherwise, tenants):
        return otherwise
    own = list(filter(is_own, tenants))
    live = (queue for queue in own if not tenants[queue].is_retired)
    candidates = [queue for queue in live if not why_refused(caller, template, queue, tenants)] or own
    return candidates[0] if len(candidates) == 1 else otherwise
