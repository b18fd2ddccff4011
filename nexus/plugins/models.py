"""The models of the `--placement` file."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from nexus.templates.fields import Duration, Model, ShardName, matching

Weight = Annotated[int, Field(ge=1, le=1_000_000)]
HttpAddress = Annotated[
    str, matching(r"https?://[^/?#\s@]+(/[^?#\s]*)?", "an address such as http://HOST:PORT/PATH")
]
Verb = Annotated[str, Field(pattern=r"^[\w./-]*$")]


class Section(Model):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        """Drop null fields, which appear when the last entry under a heading has been commented out."""
        return (
            {key: value for key, value in given.items() if value is not None}
            if isinstance(given, dict)
            else given
        )


class PluginSpec(Section):
    name: Annotated[str, Field(min_length=1, max_length=253)]  # The name is an entry point, or MODULE:CLASS.
    args: dict[str, Any] = {}
    timeout_seconds: Annotated[float, Field(gt=0, le=10)] = 0.5


class FilterSpec(PluginSpec):
    ignorable: bool = True


class ScorerSpec(PluginSpec):
    weight: Weight = 1


class ManagedResource(Section):
    name: str
    ignored_by_scheduler: Literal[False] = False  # True would make a node seem to fit that does not.


class ExtenderSpec(Section):
    """Those fields of kube-scheduler's `extenders` that bear on choosing a cluster."""

    url_prefix: HttpAddress
    filter_verb: Verb = ""
    prioritize_verb: Verb = ""
    weight: Weight = 1
    http_timeout: Annotated[Duration, BeforeValidator(str)] = "5s"
    node_cache_capable: bool = False
    managed_resources: list[ManagedResource] = []
    ignorable: bool = True


class PlacementSpec(Section):
    fetchers: list[PluginSpec] = []
    filters: list[FilterSpec] = []
    scorers: list[ScorerSpec] | None = None  # None keeps the default ones.
    extenders: list[ExtenderSpec] = []
    autoscaled: list[ShardName] = []
