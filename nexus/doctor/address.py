"""Checks whether algorithms can reach the server at the address that they are given."""

import time
from collections.abc import Collection, Iterator
from urllib.parse import urlsplit

from nexus.credentials import Credentials, SigningKeys, result_path
from nexus.doctor.findings import Finding, failure, fine, warning
from nexus.doctor.services import Records
from nexus.loopback import is_loopback
from nexus.outgoing import CallFailed, HttpClient
from nexus.runs.records import AttemptId
from nexus.settings import STANDALONE_SHARD, Settings

CHECK = "public url"
ANSWER_SECONDS = 5
NO_RUN = "00000000-0000-0000-0000-000000000000"


def check_public_url(
    settings: Settings, records: Records, keys: SigningKeys | None, clusters: Collection[str]
) -> Iterator[Finding]:
    told = (profile.public_url for profile in records.processes if profile.public_url)
    url = settings.public_url or next(told, None)
    host = (urlsplit(url).hostname or "") if url else settings.host
    remote = sorted(set(clusters) - {STANDALONE_SHARD})
    if clusters and (is_loopback(host) or host in ("0.0.0.0", "::")):
        fix = "Set --public-url to an address of the server that pods can reach."
        yield failure(CHECK, f"To a pod, {url or host} is the pod itself.", fix)
    elif url is None or keys is None or not (records.processes or settings.public_url):
        yield warning(CHECK, "It was not tried.", "Run this again while the server is up, with its keys.")
    elif problem := _try(url, keys):
        yield problem
    elif remote and ("." not in host or host.endswith((".svc", ".cluster.local"))):
        fix = "Set --public-url (the chart's `publicUrl`) to an Ingress or a load balancer."
        yield warning(
            CHECK, f"{url} is a name inside one cluster, which {', '.join(remote)} may not resolve.", fix
        )
    else:
        yield fine(CHECK, f"{url} leads to this installation from here. It was not tried from a pod.")


def _try(url: str, keys: SigningKeys) -> Finding | None:
    """Call the server as an algorithm would, about a run that does not exist.

    Only a server with our keys gets as far as saying that there is no such run.
    """
    credentials = Credentials(keys, lambda: url)
    receiver = credentials.access_for("doctor", AttemptId(NO_RUN, 1)).receiver_url
    addresses = {
        "/data/": credentials.link(result_path("doctor", NO_RUN), time.time(), 60),
        "/attempts/": f"{receiver}/algorithm/v1/check/doctor/requests/{NO_RUN}",
    }
    http = HttpClient(ANSWER_SECONDS)
    for prefix, address in addresses.items():
        try:
            answer = http.call("GET", address)
        except CallFailed as error:
            fix = "Start the server, or correct --public-url, its DNS name, certificate or firewall."
            return failure(CHECK, f"{url} does not answer from here: {error}", fix)
        if not (answer.status == 404 and f"un {NO_RUN} ".encode() in answer.body):
            fix = (
                f"It must lead to this installation, and any proxy must let {prefix} through "
                "without credentials."
            )
            return failure(CHECK, f"{url} answered {answer.status} to a signed request for {prefix}", fix)
    return None
