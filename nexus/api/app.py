from fastapi import FastAPI

from nexus import __version__
from nexus.api import data, openapi, receiver, runs, shards, status, v1_scheduler
from nexus.api.gate import Endpoint, Gate, OwnAddresses
from nexus.api.responses import EXPECTED_ERRORS, error_response
from nexus.api.services import Services


class _Api(FastAPI):
    def openapi(self) -> dict[str, object]:
        document = super().openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(openapi.COMPONENTS)
        return document


def create_app(services: Services, own_addresses: OwnAddresses | None) -> Gate:
    app = _Api(
        title="Nexus",
        version=__version__,
        # The stock pages load scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        exception_handlers=dict.fromkeys((*EXPECTED_ERRORS, Exception), error_response),
    )
    for module in (runs, v1_scheduler, receiver, data, shards, status):
        app.include_router(module.router)
    hot_posts: dict[str, Endpoint] = {
        v1_scheduler.SUBMIT_PATH: v1_scheduler.create_run,
        runs.RUNS_PATH: runs.submit_run,
    }
    return Gate(app, services, own_addresses, hot_posts)
