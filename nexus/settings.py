"""The server's settings. Each is a flag, a `NEXUS_…` variable and a key of the `--config` file."""

import ipaddress
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import yaml
from pydantic import ByteSize, DirectoryPath, Field, FilePath, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from nexus.errors import SetupError, suggest
from nexus.templates.fields import Name, ShardName, faults_of

DEFAULT_LOCAL_SHARD = "local"

Positive = Annotated[int, Field(gt=0, lt=2**31)]
Seconds = Annotated[float, Field(ge=0, lt=2**31)]
Size = Annotated[ByteSize, Field(gt=0)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="NEXUS_", env_ignore_empty=True, frozen=True)

    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8080, ge=0, le=65535, description="Port to listen on; 0 picks a free one.")
    public_url: str | None = Field(
        None, description="How algorithms reach the server. Default: the listening address."
    )
    no_auth: bool = Field(False, description="Listen beyond loopback although nobody is authenticated.")
    data: Path = Field(Path(".nexus"), description="Folder for SQLite, stored objects, keys and local runs.")
    database_url: str | None = Field(
        None, repr=False, description="postgresql://… or sqlite:///FILE. Default: SQLite under --data."
    )
    redis_url: str | None = Field(
        None, repr=False, description="redis://HOST:PORT/DB. With it, `nexus worker` runs the pipeline."
    )
    object_store_url: str | None = Field(
        None, description="s3://BUCKET/PREFIX for large payloads and results. Default: a folder under --data."
    )
    signing_keys: FilePath | None = Field(
        None, description="File of keys, one per line; the first signs. Default: made under --data."
    )
    templates: DirectoryPath | None = Field(None, description="Folder of manifests, reloaded on change.")
    kubeconfig: FilePath | None = Field(
        None, description="Cluster that holds the templates. Default: the one that the server runs in."
    )
    namespace: Name = Field("nexus", description="Namespace of templates and Jobs.")
    shards: DirectoryPath | None = Field(None, description="Folder of *.kubeconfig files, each a shard.")
    max_pending: Positive = Field(100, description="Jobs per cluster that are created but not yet started.")
    shard_calls_per_second: float = Field(500, ge=1, description="Limit on calls to each cluster.")
    local_shard: ShardName | None = Field(None, description="Own a shard of local processes, by this name.")
    local_slots: Positive = Field(
        default_factory=lambda: os.cpu_count() or 1,
        description="Processes at once on the local shard. Default: the number of CPUs.",
    )
    keep_jobs_seconds: int = Field(300, ge=0, description="How long a Job stays after its end.")
    start_grace_seconds: Seconds = Field(
        120, description="How long a missing image, Secret or the like may keep a container from starting."
    )
    report_grace_seconds: Seconds = Field(2, description="How long a Job's verdict waits for a late report.")
    retention_days: float = Field(
        30, gt=0, le=1e6, description="How long a finished run and its objects stay."
    )
    health_port: int | None = Field(
        None, ge=1, le=65535, description="Port for a worker's /healthz and /readyz. Default: none."
    )
    max_body_size: Size = Field(ByteSize(500 << 20), description="Largest submission or result.")
    max_bytes_in_flight: Size = Field(ByteSize(1 << 30), description="Cap on all bodies being received.")
    max_buffered_runs: Positive = Field(10_000, description="Submissions that may await their commit.")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="Least level logged.")

    @field_validator("public_url")
    @classmethod
    def _is_http_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.port == 0:
                raise ValueError("must look like http://HOST:PORT")
        return url

    @field_validator("redis_url")
    @classmethod
    def _is_redis_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(
            r"rediss?://([^/?#]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/\d*)?(\?.*)?", url
        ):
            raise ValueError(
                "must look like redis://[:PASSWORD@]HOST[:PORT][/DB], or the same with rediss://"
            )
        return url

    @classmethod
    def load(cls, flags: dict[str, Any], config_file: Path | None) -> Self:
        """A flag beats a variable, which beats the file."""
        from_file = _read_config(config_file) if config_file else {}
        try:
            return cls(**from_file | EnvSettingsSource(cls)() | flags)
        except ValidationError as error:
            faults = (
                f"{flag(name)} (NEXUS_{name.upper()}): {reason}" for name, reason in faults_of(error, "")
            )
            raise SetupError("\n".join(faults)) from None

    @property
    def effective_database_url(self) -> str:
        return self.database_url or f"sqlite:///{self.data.absolute() / 'nexus.db'}"

    @property
    def effective_local_shard(self) -> str | None:
        # Never a fallback: a missing cluster must not turn into commands run on the server.
        is_laptop = self.templates and not (self.shards or self.redis_url)
        return self.local_shard or (DEFAULT_LOCAL_SHARD if is_laptop else None)

    @property
    def local_folder(self) -> Path:
        """Workers on one host may share `data`, each with a local shard of its own."""
        is_default = self.local_shard in (None, DEFAULT_LOCAL_SHARD)
        return self.data / (DEFAULT_LOCAL_SHARD if is_default else f"local-{self.local_shard}")

    @property
    def retention_seconds(self) -> float:
        return self.retention_days * 86_400


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            document = tomllib.load(file) if path.suffix == ".toml" else yaml.safe_load(file) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SetupError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(document, dict):
        raise SetupError(f"--config {path} must be a mapping of settings to values.")
    values = {str(key).replace("-", "_"): value for key, value in document.items()}
    for name in values.keys() - Settings.model_fields.keys():
        raise SetupError(
            f"--config {path}: there is no setting '{name}'.{suggest(name, Settings.model_fields)}"
        )
    return values
