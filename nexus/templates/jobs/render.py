"""Renders the `batch/v1` Job of one attempt from a frozen configuration."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct, structs

from nexus.runs.jobs import KILLED
from nexus.runs.records import AttemptId, Parent, PlacementConstraints, RetryBudget
from nexus.templates import code
from nexus.templates.configuration import Configuration
from nexus.templates.jobs import gangs, runners
from nexus.templates.jobs.labels import ASSIGNED_AT, job_labels, time_label
from nexus.templates.memory import next_size
from nexus.templates.models import DEFAULT_QUEUE, TemplateSpec
from nexus.templates.pods.merging import OUR_CONTAINER, REQUIRED_AFFINITY, merged
from nexus.templates.tiers import QOS_LABEL, class_name, qos_of, resources_of

Manifest = dict[str, Any]

DEFAULT_BACKOFF_LIMIT = 6  # This is Kubernetes' own default.

# This puts a failure's last lines into the pod's status, which we see even if the pod then goes at once.
_SHOWS_LAST_LINES = {"terminationMessagePolicy": "FallbackToLogsOnError"}
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class Access(Struct, frozen=True):
    """How an attempt reaches the server. A Job that is only being shown gets no credentials."""

    server_url: str
    payload_url: str
    result_url: str | None = None
    receiver_url: str | None = None
    token: str | None = None
    after_url: str | None = None  # Only a run that has dependencies gets this address.


class OwnerJob(Struct, frozen=True):
    name: str
    uid: str


class JobDetails(Struct, frozen=True):
    """What sets one attempt's Job apart from the others of its configuration."""

    installation: str
    attempt: AttemptId
    shard: str
    parent: Parent | None = None
    owner: OwnerJob | None = None  # This is the parent's Job, if that is live on the same shard.
    retry_budget: RetryBudget | None = None  # None gives the attempt all that its template allows.
    constraints: PlacementConstraints = PlacementConstraints()
    assigned_at: float | None = None
    code: str | None = None
    queue: str = DEFAULT_QUEUE
    scheduled_time: str | None = None


def render_job(configuration: Configuration, details: JobDetails, access: Access) -> Manifest:
    """Render the Job.

    It has no time-to-live, because it must stay until its outcome is stored, however long that takes.
    """
    environment = configuration.spec.runtime_environment
    labels = job_labels(details.installation, configuration.algorithm, details.queue, details.attempt)
    qos = None if details.constraints.has_fallen_back else qos_of(configuration.spec.dispatch)
    labels |= _filled(**{QOS_LABEL: qos, ASSIGNED_AT: time_label(details.assigned_at)})
    replicas = configuration.spec.dispatch.replicas
    labels |= gangs.labels_of(replicas) if replicas else {}
    own = _filled(labels=labels, annotations=environment.annotations)
    metadata = merged(own, configuration.pod_template.get("metadata", {}))
    owner, retry_budget = details.owner, details.retry_budget
    if configuration.is_runner:  # The template's deadline is for each run, and a runner has none.
        retry_budget = RetryBudget(0, None)
    owners = owner and [{"apiVersion": "batch/v1", "kind": "Job", "name": owner.name, "uid": owner.uid}]
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": _filled(name=details.attempt.job_name, **metadata, ownerReferences=owners),
        "spec": _filled(
            backoffLimit=retry_budget.retries if retry_budget else environment.maximum_retries,
            activeDeadlineSeconds=retry_budget.seconds if retry_budget else environment.deadline_seconds,
            podFailurePolicy={"rules": list(_failure_rules(configuration, details.attempt.run_id))},
            template={"metadata": metadata, "spec": _pod(configuration, details, access)},
        )
        | (gangs.job_fields(replicas) if replicas else {}),
    }


def full_retry_budget(spec: TemplateSpec) -> RetryBudget:
    limits = spec.runtime_environment
    retries = DEFAULT_BACKOFF_LIMIT if limits.maximum_retries is None else limits.maximum_retries
    return RetryBudget(retries, limits.deadline_seconds)


def _pod(configuration: Configuration, details: JobDetails, access: Access) -> Manifest:
    spec, run_id = configuration.spec, details.attempt.run_id
    mounts, constraints = list(_mounts(spec)), details.constraints
    tier = None if constraints.has_fallen_back else spec.dispatch.tier
    container = _filled(
        name=OUR_CONTAINER,
        image=spec.container.reference,
        imagePullPolicy="IfNotPresent",
        command=code.command_of(spec),
        args=[
            _fill_placeholder(argument, run_id, access.payload_url) for argument in runners.arguments_of(spec)
        ],
        env=_environment(spec, _variables(configuration, details, access)),
        envFrom=spec.runtime_environment.mapped_environment_variables,
        resources=_filled(**resources_of(spec, has_fallen_back=constraints.has_fallen_back)),
        volumeMounts=[mount for mount, _ in mounts],
        **_SHOWS_LAST_LINES,
    )
    ours = _filled(
        restartPolicy="Never",
        # A Service named `nexus` would otherwise inject NEXUS_PORT and similar variables.
        enableServiceLinks=False,
        serviceAccountName=spec.container.service_account_name,
        containers=[container],
        volumes=[{"name": mount["name"], **source} for mount, source in mounts],
        priorityClassName=tier and class_name(tier),
        subdomain=spec.dispatch.replicas and gangs.SERVICE_NAME,
    )
    pod = merged(ours, configuration.pod_template.get("spec", {}))
    algorithm, *sidecars = pod["containers"]
    return _filled(
        **pod
        | {
            "containers": [algorithm | {"name": run_id}, *sidecars],
            "initContainers": [_SHOWS_LAST_LINES | each for each in pod.get("initContainers", ())],
            "affinity": _kept_from(constraints.avoided, _kept_to(constraints.nodes, pod.get("affinity"))),
        }
    )


def _kept_to(nodes: Sequence[str], affinity: Manifest | None) -> Manifest | None:
    """Restrict the affinity to these nodes.

    Terms are alternatives, and a requirement on a field takes just one name.
    """
    if not nodes:
        return affinity
    of_nodes = (affinity or {}).get("nodeAffinity") or {}
    terms = [
        term
        | {
            "matchFields": [
                *term.get("matchFields", ()),
                {"key": "metadata.name", "operator": "In", "values": [name]},
            ]
        }
        for term in (of_nodes.get(REQUIRED_AFFINITY) or {}).get("nodeSelectorTerms") or [{}]
        for name in nodes
    ]
    return (affinity or {}) | {"nodeAffinity": of_nodes | {REQUIRED_AFFINITY: {"nodeSelectorTerms": terms}}}


def _kept_from(nodes: Sequence[str], affinity: Manifest | None) -> Manifest | None:
    """Add a preference for any other node. A requirement could strand the pod, long after its reason."""
    if not nodes:
        return affinity
    of_nodes = (affinity or {}).get("nodeAffinity") or {}
    others = [{"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in nodes]
    terms = [*of_nodes.get(_PREFERRED, ()), {"weight": 100, "preference": {"matchFields": others}}]
    return (affinity or {}) | {"nodeAffinity": of_nodes | {_PREFERRED: terms}}


def _fill_placeholder(argument: str, run_id: str, payload_url: str) -> str:
    if "sas-uri" in argument:
        return argument.replace("%s", payload_url)
    if "request-id" in argument:
        return argument.replace("%s", run_id)
    return argument


def _environment(spec: TemplateSpec, ours: list[Manifest]) -> list[Manifest]:
    """Return the container's variables.

    Ours come first, since `$(NAME)` sees only earlier variables. A template's variable of the same name is
    dropped, since it would replace ours.
    """
    taken = {variable["name"] for variable in ours}
    return [*ours, *(each for each in _own_variables(spec) if each.get("name") not in taken)]


def _own_variables(spec: TemplateSpec) -> list[Manifest]:
    """Return the template's variables, with PYTHONUNBUFFERED.

    Python would otherwise hold back what it prints, and lose it when the process is killed.
    """
    own = spec.runtime_environment.environment_variables
    is_set = any(variable.get("name") == "PYTHONUNBUFFERED" for variable in own)
    return own if is_set else [*own, {"name": "PYTHONUNBUFFERED", "value": "1"}]


def _variables(configuration: Configuration, details: JobDetails, access: Access) -> list[Manifest]:
    parent, replicas = details.parent, configuration.spec.dispatch.replicas
    if replicas and access.receiver_url:
        of_member = f"{access.receiver_url}{gangs.RANK_MARK}$(RANK)"
        access = structs.replace(access, receiver_url=of_member, result_url=f"{of_member}/result")
    variables = _filled(
        NEXUS__ALGORITHM_NAME=configuration.algorithm,
        NEXUS__SHARD_NAME=details.shard,
        NEXUS__PARENT_REQUEST_ID=parent and parent.run_id,
        NEXUS__PARENT_ALGORITHM_NAME=parent and parent.algorithm,
        NEXUS_RUN_ID=details.attempt.run_id,
        NEXUS_ATTEMPT=str(details.attempt.number),
        NEXUS_SCHEDULED_TIME=details.scheduled_time,
        NEXUS_PAYLOAD_URL=access.payload_url,
        NEXUS_RESULT_URL=access.result_url,
        NEXUS_AFTER_URL=access.after_url,
        NEXUS_FILES_URL=access.receiver_url and f"{access.receiver_url}/files",
        NEXUS_CHECKPOINT_URL=access.receiver_url and f"{access.receiver_url}/checkpoint",
        NEXUS_REPORT_URL=access.receiver_url and f"{access.receiver_url}/reports",
        NEXUS_URL=access.server_url,
        NEXUS_TOKEN=access.token,
        NEXUS__CLIENT__RECEIVER=access.receiver_url,
        NEXUS__CLIENT__SCHEDULER=access.server_url,
        NEXUS__CLIENT__SCHEDULER_ACCESS_TOKEN=access.token,
        # Older versions of the SDK read these addresses, and send a token to neither.
        NEXUS__RECEIVER_URL=access.receiver_url,
        NEXUS__SCHEDULER_URL=access.receiver_url,
    )
    if configuration.is_runner:
        work_url = access.receiver_url and f"{access.receiver_url}/work"
        variables |= _filled(NEXUS_WORK_URL=work_url, **runners.variables_of(configuration.spec))
    variables |= _filled(**code.variables_of(configuration, details.code))
    of_gang = gangs.variables_of(details.attempt, replicas) if replicas else []
    return [*of_gang, *({"name": name, "value": str(value)} for name, value in variables.items())]


def _mounts(spec: TemplateSpec) -> Iterator[tuple[Manifest, Manifest]]:
    """Yield each mount, with the source of its volume."""
    if spec.datadog_integration_settings.mount_datadog_socket:
        socket = {"name": "dsdsocket", "mountPath": "/var/run/datadog"}
        yield socket, {"hostPath": {"path": "/var/run/datadog/"}}
    if code.needs_volume(spec):  # The image may have no folder that its user can write to.
        yield {"name": code.VOLUME, "mountPath": code.FOLDER}, {"emptyDir": {}}
    environment = spec.runtime_environment
    for name, mount in sorted(environment.configuration_file_mounts.items()):
        yield mount, {"configMap": {"name": name}}
    for name, mount in sorted(environment.secret_file_mounts.items()):
        yield mount, {"secret": {"secretName": name}}
    for name, mount in sorted(environment.storage_mounts.items()):
        yield (
            mount,
            {"emptyDir": {}} if name == "emptyDir" else {"persistentVolumeClaim": {"claimName": name}},
        )


def _failure_rules(configuration: Configuration, container: str) -> Iterator[Manifest]:
    spec, behaviour = configuration.spec, configuration.spec.error_handling_behaviour
    # Kubernetes would retry a pod that ran out of memory at the same size. Its rules can match only the exit
    # code.
    left_to_us = [KILLED] if next_size(spec) else []
    # A runner's leases belong to one process, and a gang restarts whole. So no second pod may replace theirs.
    is_irreplaceable = configuration.is_runner or spec.dispatch.replicas
    on_eviction = "FailJob" if is_irreplaceable else "Ignore"
    yield {"action": on_eviction, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    for action, codes in (
        ("FailJob", [*behaviour.fatal_exit_codes, *left_to_us]),
        ("Ignore", [] if is_irreplaceable else behaviour.transient_exit_codes),
    ):
        # Kubernetes wants the codes sorted, without duplicates or 0.
        if values := sorted(set(codes) - {0}):
            # Without the container's name, the code with which a sidecar is stopped would match too.
            on_codes = {"containerName": container, "operator": "In", "values": values}
            yield {"action": action, "onExitCodes": on_codes}


def _filled(**fields: Any) -> Manifest:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
