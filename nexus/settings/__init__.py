"""The server's settings. Each is a flag, a `NEXUS_…` variable and a key of the `--config` file."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, DirectoryPath, Field, FilePath, InstanceOf, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from nexus.access.destinations import Destination
from nexus.access.rights import Grant
from nexus.errors import SetupError
from nexus.loopback import is_loopback
from nexus.runs.files import MAX_FILE_BYTES
from nexus.runs.text.logs import DEFAULT_MAX_BYTES, LogLimit
from nexus.settings import values
from nexus.settings.sources import read_config, unknown_variables
from nexus.templates.fields import Name, ShardName, faults_of

DEFAULT_LOCAL_SHARD = "local"
STANDALONE_SHARD = "standalone"
EVERYONE = "*"

# Whoever signs in to our application at a public provider has these claims.
_UNSELECTIVE_CLAIMS = {"iss", "aud", "azp", "client_id", "typ", "token_use", "ver", "email_verified"}

Positive = Annotated[int, Field(gt=0, lt=2**31)]
Seconds = Annotated[float, Field(ge=0, lt=2**31)]
LabelValue = Annotated[str, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$")]
Size = Annotated[ByteSize, Field(gt=0)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="NEXUS_", env_ignore_empty=True, frozen=True)

    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8080, ge=0, le=65535, description="Port to listen on; 0 picks a free one.")
    public_url: str | None = Field(
        None, description="How algorithms reach the server. Default: the listening address."
    )
    auth: bool = Field(
        False, description="Demand a token. Implied by --oidc-issuer or a --host beyond loopback."
    )
    no_auth: bool = Field(False, description="Allow listening beyond loopback without authentication.")
    oidc_issuer: str | None = Field(None, description="Accept the JWTs of this OpenID Connect provider.")
    oidc_audience: str | None = Field(
        None, description="What a JWT's `aud` must include or, if it has no `aud`, its `client_id`."
    )
    oidc_client_id: str | None = Field(
        None,
        description="Nexus's client at the provider. With it, the console and `nexus login` sign people in.",
    )
    oidc_client_secret: str | None = Field(
        None, repr=False, description="That client's secret, if it has one."
    )
    oidc_scopes: str = Field("openid profile email", description="The scopes that a sign-in asks for.")
    oidc_name_claim: str = Field("sub", description="The claim that names the caller.")
    oidc_roles_claim: str = Field("roles", description="The claim that lists the caller's groups or roles.")
    oidc_roles: Annotated[dict[str, InstanceOf[Grant]], NoDecode] = Field(
        default_factory=dict, description="Maps the roles claim's values to roles, in YAML or JSON."
    )
    oidc_required_claims: Annotated[dict[str, tuple[str, ...]], NoDecode] = Field(
        default_factory=dict, description="Claims that every JWT must have, each with one or more values."
    )
    oidc_private_issuer: bool = Field(
        False,
        description="Only your own people can get a JWT from the issuer, so `*` may have a role.",
    )
    rate_limit: float | None = Field(
        None, ge=0.001, le=1e9, description="Submissions a second for each caller. Default: no limit."
    )
    rate_burst: Positive = Field(
        100, description="Submissions that a caller may make at once, under --rate-limit."
    )
    data: Path = Field(Path(".nexus"), description="Folder for SQLite, stored objects, keys and local runs.")
    database_url: str | None = Field(
        None, repr=False, description="postgresql://… or sqlite:///FILE. Default: SQLite under --data."
    )
    redis_url: str | None = Field(
        None, repr=False, description="redis://HOST:PORT/DB. With it, `nexus worker` runs the pipeline."
    )
    object_store_url: str | None = Field(
        None, description="s3://BUCKET/PREFIX for files and large results. Default: a folder under --data."
    )
    signing_keys: FilePath | None = Field(
        None, description="File of keys, one per line; the first signs. Default: made under --data."
    )
    signing_keys_secret: str | None = Field(
        None,
        pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$",
        description="In a pod, NAMESPACE/NAME of a Secret to copy the keys from. An empty one is filled.",
    )
    templates: DirectoryPath | None = Field(None, description="Folder of manifests, reloaded on change.")
    kubeconfig: FilePath | None = Field(
        None, description="Cluster that holds the templates. Default: the one that the server runs in."
    )
    namespace: Name = Field("nexus", description="Namespace of templates and Jobs.")
    shards: DirectoryPath | None = Field(None, description="Folder of *.kubeconfig files, each a shard.")
    standalone: bool = Field(
        False, description="Make the cluster that holds the templates a shard, `standalone`."
    )
    no_sync: bool = Field(
        False, description="Copy no Secret, ConfigMap, template or workgroup to the shards."
    )
    sync_alias: LabelValue | None = Field(
        None, description="The name that marks copies on shards as ours. Default: the installation's id."
    )
    max_pending: Positive = Field(
        100, description="The most Jobs per cluster that are created but not yet started."
    )
    placement: FilePath | None = Field(
        None, description="File of scorers, plugins and autoscaled shards, reloaded on change."
    )
    reserve_after_seconds: Seconds = Field(
        300, description="How long smaller runs may overtake a run that cannot start."
    )
    move_after_seconds: Seconds = Field(
        60, description="How long a Job may find no room before it moves to a shard that has some."
    )
    shard_calls_per_second: float = Field(500, ge=1, description="Limit on calls to each cluster.")
    local_shard: ShardName | None = Field(None, description="Run a shard of local processes, with this name.")
    local_slots: Positive = Field(
        default_factory=lambda: os.cpu_count() or 1,
        description="Processes at once on the local shard. Default: the number of CPUs.",
    )
    keep_jobs_seconds: int = Field(300, ge=0, description="How long a Job stays after its end.")
    start_grace_seconds: Seconds = Field(
        120, description="How long a missing image, Secret or the like may keep a container from starting."
    )
    report_grace_seconds: Seconds = Field(
        2, description="How long a Job's result is held back for a late report from the algorithm."
    )
    retention_days: float | None = Field(
        None, gt=0, le=1e6, description="Delete runs this long after they have finished. Default: never."
    )
    webhook_prefixes: Annotated[tuple[str, ...], NoDecode] = Field(
        default_factory=tuple,
        description="Comma-separated address prefixes to which webhooks may go. Default: none.",
    )
    destinations: Annotated[dict[Name, InstanceOf[Destination]], NoDecode] = Field(
        default_factory=dict,
        repr=False,
        description="Where notifications may go, by name, in YAML or JSON. Default: nowhere.",
    )
    smtp_url: str | None = Field(
        None, repr=False, description="The mail server for notifications: smtp://[USER:PASSWORD@]HOST[:PORT]."
    )
    smtp_from: str | None = Field(None, description="The address from which notifications are mailed.")
    schedule_sign_in_days: float = Field(
        30,
        gt=0,
        le=1e6,
        description="A person's schedules stop when they have not used Nexus for this many days.",
    )
    health_port: int | None = Field(
        None,
        ge=1,
        le=65535,
        description="Port for /livez, /healthz, /readyz and /metrics, open to all. Default: none.",
    )
    max_body_size: Size = Field(ByteSize(500 << 20), description="Largest submission or result.")
    max_file_size: Annotated[Size, Field(le=MAX_FILE_BYTES)] = Field(
        ByteSize(MAX_FILE_BYTES), description="Largest file or checkpoint."
    )
    max_log_size: Annotated[ByteSize, Field(ge=64 << 10)] = Field(
        ByteSize(DEFAULT_MAX_BYTES),
        description="Output kept of each attempt. Of a longer log, the start and the end are kept.",
    )
    max_bytes_in_flight: Size = Field(
        ByteSize(1 << 30), description="Cap on the payloads that all requests hold in memory."
    )
    max_buffered_runs: Positive = Field(
        10_000, description="The most submissions that may wait for their commit."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="Lowest level that is logged."
    )
    log_format: Literal["text", "json"] = Field("text", description="How the log is written: text or json.")

    _is_http_url = field_validator("public_url")(values.http_url)
    _is_redis_url = field_validator("redis_url")(values.redis_url)
    _has_no_key = field_validator("object_store_url")(values.object_store_url)
    _read_claims = field_validator("oidc_required_claims", mode="before")(values.required_claims)
    _is_issuer = field_validator("oidc_issuer")(values.issuer)
    _read_prefixes = field_validator("webhook_prefixes", mode="before")(values.webhook_prefixes)
    _read_destinations = field_validator("destinations", mode="before")(values.destinations)
    _is_smtp_url = field_validator("smtp_url")(values.smtp_url)
    _is_email_address = field_validator("smtp_from")(values.email_address)
    _read_grants = field_validator("oidc_roles", mode="before")(values.grants)

    @classmethod
    def load(cls, flags: dict[str, Any], config_file: Path | None) -> Self:
        """Load the settings. A flag overrides a variable, which overrides the file."""
        from_file = read_config(config_file, cls.model_fields) if config_file else {}
        try:
            settings = cls(**from_file | EnvSettingsSource(cls)() | flags)
        except ValidationError as error:
            faults = (
                f"{flag(name)} (NEXUS_{name.upper()}): {reason}" for name, reason in faults_of(error, "")
            )
            raise SetupError("\n".join(faults)) from None
        try:
            settings._refuse_contradictions()
        except SetupError as error:  # A setting that seems to be missing may be mistyped.
            raise SetupError("\n".join([str(error), *unknown_variables(cls.model_fields)])) from None
        return settings

    def _refuse_contradictions(self) -> None:
        oidc = (self.oidc_issuer, self.oidc_audience, self.oidc_roles)
        if any(oidc) and not all(oidc):
            raise SetupError("Give all of --oidc-issuer, --oidc-audience and --oidc-roles, or none.")
        if self.oidc_client_id and not self.oidc_issuer:
            raise SetupError("--oidc-client-id needs --oidc-issuer, --oidc-audience and --oidc-roles.")
        is_restricted = self.oidc_private_issuer or self.oidc_required_claims.keys() - _UNSELECTIVE_CLAIMS
        if EVERYONE in self.oidc_roles and not is_restricted:
            raise SetupError(
                f"--oidc-roles gives `{EVERYONE}` a role, which anyone who can sign in at the issuer "
                "would get. Give --oidc-required-claims with a claim that only your own people have, such as "
                "{hd: example.com}, or --oidc-private-issuer if nobody else can sign in there."
            )
        is_mailed = any(each.email for each in self.destinations.values())
        if is_mailed and not (self.smtp_url and self.smtp_from):
            raise SetupError("A destination with `email` needs --smtp-url and --smtp-from.")
        if self.no_auth and (self.auth or self.oidc_issuer):
            raise SetupError("--no-auth contradicts --auth and --oidc-issuer. Leave one of them out.")

    @property
    def demands_tokens(self) -> bool:
        return not self.no_auth and (self.auth or bool(self.oidc_issuer) or not is_loopback(self.host))

    @property
    def has_clusters(self) -> bool:
        return bool(self.shards or self.standalone)

    @property
    def syncs(self) -> bool:
        """Return whether this process copies objects to the shards.

        Only a cluster has Secrets to copy, and a folder of manifests does not.
        """
        has_source = self.kubeconfig or "KUBERNETES_SERVICE_HOST" in os.environ
        return bool(has_source) and not (self.templates or self.no_sync)

    @property
    def may_sync(self) -> bool:
        """Return whether any process of the installation may copy objects.

        A worker can have a --kubeconfig that this process lacks.
        """
        return self.syncs or bool(self.redis_url and not self.no_sync)

    @property
    def sqlite_file(self) -> Path:
        return self.data.absolute() / "nexus.db"

    @property
    def effective_database_url(self) -> str:
        return self.database_url or f"sqlite:///{self.sqlite_file}"

    @property
    def lacks_database(self) -> bool:
        """Return whether the database is the default SQLite file, and that has not been created."""
        return not self.database_url and not self.sqlite_file.exists()

    def require_database(self) -> None:
        """Raise if there is no database, since opening SQLite would silently create an empty one."""
        if self.lacks_database:
            raise SetupError(
                f"There is no database in {self.data}. Give the server's --data or --database-url."
            )

    @property
    def objects_folder(self) -> Path:
        return self.data / "objects"

    @property
    def effective_local_shard(self) -> str | None:
        # The local shard is never a fallback, because a missing cluster must not turn into commands run on
        # the server.
        is_laptop = self.templates and not (self.has_clusters or self.redis_url)
        return self.local_shard or (DEFAULT_LOCAL_SHARD if is_laptop else None)

    @property
    def local_folder(self) -> Path:
        """Return the local shard's folder.

        Workers on one host may share `data`, each with a local shard of its own.
        """
        is_default = self.local_shard in (None, DEFAULT_LOCAL_SHARD)
        return self.data / (DEFAULT_LOCAL_SHARD if is_default else f"local-{self.local_shard}")

    @property
    def log_limit(self) -> LogLimit:
        return LogLimit(int(self.max_log_size))

    @property
    def signing_keys_file(self) -> Path:
        return self.signing_keys or self.data / "signing-keys"

    @property
    def retention_seconds(self) -> float:
        return (self.retention_days or math.inf) * 86_400


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
