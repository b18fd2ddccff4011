"""Checks the templates, the cluster that holds them, and the shards."""

from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from functools import partial

from nexus.catalog.files import manifest_files, read_file
from nexus.catalog.manifests import Entry, read_manifest, resources_path
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.doctor.findings import Finding, failure, fine, warning
from nexus.kube import rights
from nexus.kube.cluster import Cluster, ClusterError, Object
from nexus.kube.dry_run import refusal_of_jobs
from nexus.kube.informer import list_all
from nexus.settings import STANDALONE_SHARD, Settings
from nexus.sync.rules.digests import RESOURCE_KINDS
from nexus.templates.models import API_VERSION, QUEUE_KIND, SCHEDULE_KIND

MIN_MINOR_VERSION = 27
APPLY_CRDS = "Run `kubectl apply -f charts/nexus/crds` on that cluster."


def check_templates(settings: Settings, shards: Collection[str]) -> Iterator[Finding]:
    if settings.templates:
        entries = [entry for file in manifest_files(settings.templates) for entry in read_file(file)]
        yield from _check_manifests(settings, entries, shards)
        return
    with closing(Cluster(settings.kubeconfig)) as cluster:
        try:
            yield from _check_source(settings, cluster, shards)
        except ClusterError as error:
            fix = (
                "Give --templates DIR, or a --kubeconfig that leads to the cluster that holds the templates."
            )
            # A worker needs neither templates nor their cluster, unless it is to copy Secrets.
            is_optional = settings.redis_url and not (settings.kubeconfig or settings.syncs)
            yield (warning if is_optional else failure)("templates", error, fix)


def check_shard(
    settings: Settings, name: str, cluster: Cluster, of_queues: Collection[str] = ()
) -> Iterator[Finding]:
    """Check a cluster. `of_queues` are the namespaces of the queues that may use the shard."""
    check, namespace = f"shard {name}", settings.namespace
    is_source = settings.standalone and name == STANDALONE_SHARD
    copies = settings.syncs and not is_source
    try:
        version = cluster.call("GET", "/version")
        lacking = list(
            rights.denied(cluster, namespace, {**rights.RUN_JOBS, **(rights.WRITE_COPIES if copies else {})})
        )
        findings = [*_check_launching(check, cluster, namespace)]
        for each in sorted(of_queues):
            findings += _check_queues_namespace(settings, check, cluster, each)
        if unseen := list(rights.denied(cluster, "", rights.SEE_NODES)):
            detail = f"We may not {'; '.join(unseen)} cluster-wide, so runs go there unchecked for fit."
            findings.append(
                warning(check, detail, "Install the chart there with `seeNodes` on, or grant these.")
            )
        if copies and _kinds_without_crd(cluster):
            findings.append(warning(check, "It has no CRDs, so templates are not copied to it.", APPLY_CRDS))
    except ClusterError as error:
        fix = "Check its kubeconfig's address, authority and token: `kubectl --kubeconfig FILE auth whoami`."
        yield failure(check, f"It cannot be reached: {error}", fix)
        return
    finally:
        cluster.close()
    if lacking:
        how = "standalone=true" if is_source else "mode=shard"
        fix = f"Install the chart there with `--set {how}` and use its service account, or grant these."
        findings.append(failure(check, f"In namespace {namespace} we may not {'; '.join(lacking)}.", fix))
    if int(str(version.get("minor")).rstrip("+") or MIN_MINOR_VERSION) < MIN_MINOR_VERSION:
        fix = f"Upgrade it to 1.{MIN_MINOR_VERSION} or later."
        findings.append(failure(check, f"Kubernetes {version.get('gitVersion')} is too old.", fix))
    also = f", in {', '.join(sorted(of_queues))} too" if of_queues else ""
    yield from findings or [
        fine(check, f"Kubernetes {version.get('gitVersion')}, with every right that we need{also}.")
    ]


def _check_queues_namespace(
    settings: Settings, check: str, cluster: Cluster, namespace: str
) -> Iterator[Finding]:
    needed = {**rights.RUN_JOBS, **(rights.WRITE_QUEUES_COPIES if settings.syncs else {})}
    if lacking := list(rights.denied(cluster, namespace, needed)):
        what = "do anything" if len(lacking) == len(needed) else "; ".join(lacking)
        fix = (
            "Create it there, and add it to the chart's `queueNamespaces`. Or limit its queue's `workgroups`."
        )
        yield failure(check, f"In namespace {namespace}, which is a queue's, we may not {what}.", fix)
    else:
        yield from _check_launching(check, cluster, namespace)


def _check_launching(check: str, cluster: Cluster, namespace: str) -> Iterator[Finding]:
    error = refusal_of_jobs(cluster, namespace, {})
    if error and error.status == 404:
        fix = f"Run `kubectl create namespace {namespace}` there, or correct its name."
        yield failure(check, f"It has no namespace {namespace}.", fix)
    elif error and ' cannot create resource "jobs"' not in str(error):
        # A missing right is reported by another check.
        fix = f"Look at namespace {namespace} there, its ResourceQuotas, and the admission webhooks."
        yield failure(check, f"It refuses Jobs: {error}", fix)


def _check_source(settings: Settings, cluster: Cluster, shards: Collection[str]) -> Iterator[Finding]:
    if absent := _kinds_without_crd(cluster):
        yield failure("crds", f"The cluster has no CRD for {' or '.join(absent)}.", APPLY_CRDS)
        return
    if _crds_have_our_fields(cluster):
        yield fine("crds", "Both are installed.")
    else:
        yield warning(
            "crds", "They lack our additions, so `spec.dispatch` and `clusters` are dropped.", APPLY_CRDS
        )
    # A server beside workers copies nothing, and has no shards.
    copies = settings.syncs and settings.has_clusters
    needed = rights.READ_ORIGINALS if copies else rights.READ_TEMPLATES
    if lacking := list(rights.denied(cluster, settings.namespace, needed)):
        fix = "Use the chart's service account, or grant these." + " --no-sync needs fewer." * copies
        yield failure("templates", f"In namespace {settings.namespace} we may not {'; '.join(lacking)}.", fix)
        return
    entries: list[Entry] = []
    for kind in RESOURCE_KINDS:
        entries += _list(cluster, kind, settings.namespace)
    for kind, effect in (
        (QUEUE_KIND, "only `default` is sure to exist"),
        (SCHEDULE_KIND, "their manifests do nothing"),
    ):
        try:
            entries += _list(cluster, kind, settings.namespace)
        except ClusterError as error:
            if error.status not in (403, 404):
                raise
            plural = f"{kind.lower()}s"
            grant = f"Grant list and watch on {plural}.nexus.runs, as the chart does."
            yield warning(
                plural,
                f"They cannot be read, so {effect}: {error}",
                APPLY_CRDS if error.status == 404 else grant,
            )
    yield from _check_manifests(settings, entries, shards)


def _list(cluster: Cluster, kind: str, namespace: str) -> list[Entry]:
    return list_all(cluster, resources_path(kind, namespace), {}, partial(_read, kind))[0]


def _read(kind: str, resource: Object) -> Entry:
    return read_manifest(resource, f"{kind} {resource['metadata']['name']}", "ignore")


def _kinds_without_crd(cluster: Cluster) -> list[str]:
    try:
        served = {resource["kind"] for resource in cluster.call("GET", f"/apis/{API_VERSION}")["resources"]}
    except ClusterError as error:
        if error.status != 404:
            raise
        served = set()
    return [kind for kind in RESOURCE_KINDS if kind not in served]


def _crds_have_our_fields(cluster: Cluster) -> bool:
    """Check the CRDs through the published schema, since reading a CRD itself takes a cluster-wide right."""
    with suppress(ClusterError, KeyError):
        schemas = cluster.call("GET", f"/openapi/v3/apis/{API_VERSION}")["components"]["schemas"]
        specs = [schema.get("properties", {}).get("spec", {}) for schema in schemas.values()]
        return {"dispatch", "clusters"} <= {name for spec in specs for name in spec.get("properties", ())}
    return True


def _check_manifests(settings: Settings, entries: list[Entry], shards: Collection[str]) -> Iterator[Finding]:
    snapshot = CatalogSnapshot(entries)
    findings = [
        warning("templates", problem, "Correct the manifest. `nexus validate FILE` checks it.")
        for problem in snapshot.problems
    ]
    takes_every_run = settings.effective_local_shard and not settings.local_shard
    for name, workgroup in sorted(snapshot.workgroups.items()):
        if not takes_every_run and not set(workgroup.shards) & set(shards):
            detail = f"Workgroup {name} needs shard {' or '.join(workgroup.shards)}, so its runs wait."
            findings.append(
                warning("templates", detail, f"Add {workgroup.shards[0]}.kubeconfig to --shards.")
            )
    if not snapshot.templates:
        where = settings.templates or f"namespace {settings.namespace}"
        findings.append(warning("templates", f"There is no usable template in {where}.", "Add one."))
    yield from findings or [fine("templates", snapshot.counts)]
