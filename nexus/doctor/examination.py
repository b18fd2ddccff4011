"""Runs all of the doctor's checks."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

from nexus.doctor import services
from nexus.doctor.address import check_public_url
from nexus.doctor.clusters import check_shard, check_templates
from nexus.doctor.findings import Finding, failure, fine, warning
from nexus.doctor.identities import check_identities
from nexus.doctor.services import Records
from nexus.errors import SetupError
from nexus.plugins.policy_file import PolicyFile
from nexus.settings import Settings
from nexus.settings.sources import unknown_variables
from nexus.shards.discovery import Discovery, ShardSource
from nexus.store.queries.fleet.members import Role


def examine(settings: Settings) -> Iterator[Finding]:
    for detail in unknown_variables(Settings.model_fields):
        yield warning("settings", detail, "Correct its name, or unset it.")
    database, records = services.check_database(settings)
    yield database
    if records.tokens is not None:
        yield from services.check_runs(settings, records)
        yield from services.check_processes(records)
    key_finding, keys = services.check_keys(settings, records.processes)
    yield key_finding
    sources: dict[str, ShardSource] = {}
    try:
        sources = Discovery(settings, installation="").sources()
    except SetupError as error:
        yield failure("shards", error, "Rename one of them.")
    clusters = {name: source.connect(_accept_any) for name, source in sources.items() if source.connect}
    known = {*sources, *(shard.terms.name for shard in records.shards)}
    remote = {*clusters, *(shard.terms.name for shard in records.shards if not shard.terms.is_local)}
    checks = [
        services.check_redis(settings),
        services.check_storage(settings, records.processes),
        services.check_access(settings, records),
        check_templates(settings, known),
        _check_placement(settings, known),
        *(
            check_shard(settings, name, cluster, records.namespaces_on(name))
            for name, cluster in clusters.items()
        ),
        _check_other_shards(sources, records),
        services.check_copies(records),
        check_public_url(settings, records, keys, remote),
    ]
    # The checks run in parallel, because each dead cluster takes a timeout.
    with ThreadPoolExecutor(32) as pool:
        for findings in pool.map(list[Finding], checks):
            yield from findings
    yield from check_identities({name: each.identity for name, each in clusters.items()}, records.bound)


def _accept_any(*_: object) -> None:
    """Accept any cluster.

    The doctor changes nothing, and `check_identities` reports a cluster that is the wrong one.
    """


def _check_placement(settings: Settings, shards: Collection[str]) -> Iterator[Finding]:
    if not settings.placement:
        return
    file = PolicyFile(settings.placement)
    findings = [failure("placement", problem, "Correct the file.") for problem in file.problems]
    for name in sorted(file.policy.autoscaled - set(shards)):
        findings.append(
            warning("placement", f"`autoscaled` names {name}, which is not a shard.", "Correct it.")
        )
    scorers = ", ".join(each.name for each in file.policy.scorers) or "none"
    yield from findings or [fine("placement", f"Scorers: {scorers}.")]


def _check_other_shards(sources: dict[str, ShardSource], records: Records) -> Iterator[Finding]:
    """Check the shards for which this process has no kubeconfig."""
    served = {shard.terms.name for shard in records.shards if not shard.problem}
    has_workers = any(profile.role is Role.WORKER for profile in records.processes)
    for name, source in sources.items():
        if source.connect:
            continue
        if has_workers and name not in served:
            yield failure(
                f"shard {name}", "No running worker has it.", "Start the worker with these settings."
            )
        else:
            yield fine(f"shard {name}", "Local processes.")
    if records.shards and all(shard.terms.name in records.cordoned for shard in records.shards):
        yield warning("shards", "All are cordoned, so runs wait.", "Use `nexus uncordon` on one.")
    for shard in records.shards:
        name = shard.terms.name
        if shard.refusal:
            fix = "Mend that on its cluster. Its runs wait, or go to other shards."
            yield failure(f"runs on {name}", f"Its worker cannot launch them: {shard.refusal}", fix)
        if name in sources:
            continue
        if shard.problem:
            fix = "Start the worker that has it, and run this with that worker's settings."
            yield failure(f"shard {name}", f"It is unreachable: {shard.problem}", fix)
        else:
            yield fine(
                f"shard {name}", f"{shard.holder} reaches it. Use that worker's settings to check more."
            )
    if not (sources or records.shards):
        yield failure(
            "shards", "There are none, so runs wait.", "Give --shards, --standalone or --local-shard."
        )
