"""An algorithm on version 1.2.14 of the official SDK, which sends no token. It submits one child."""

import asyncio
from dataclasses import dataclass

import pandas
from adapta.metrics import MetricsProvider
from injector import inject
from nexus_client_sdk.models.scheduler import SdkParentRequest
from nexus_client_sdk.nexus.abstractions.algorithm_cache import InputCache
from nexus_client_sdk.nexus.abstractions.logger_factory import LoggerFactory
from nexus_client_sdk.nexus.abstractions.nexus_object import AlgorithmResult
from nexus_client_sdk.nexus.algorithms import MinimalisticAlgorithm
from nexus_client_sdk.nexus.async_extensions.nexus_scheduler_async_client import NexusSchedulerAsyncClient
from nexus_client_sdk.nexus.core.app_core import Nexus
from nexus_client_sdk.nexus.input.payload_reader import AlgorithmPayload


@dataclass
class Delegation(AlgorithmPayload):
    child: str


@dataclass
class Submitted(AlgorithmResult):
    run_id: str

    def result(self):
        return pandas.DataFrame({"child": [self.run_id]})

    def to_kwargs(self):
        return {}


class Delegate(MinimalisticAlgorithm):
    @inject
    def __init__(
        self,
        metrics_provider: MetricsProvider,
        logger_factory: LoggerFactory,
        cache: InputCache,
        payload: Delegation,
        scheduler: NexusSchedulerAsyncClient,
    ):
        super().__init__(metrics_provider, logger_factory, cache=cache)
        self._child, self._scheduler = payload.child, scheduler

    async def _context_open(self):
        pass

    async def _context_close(self):
        pass

    async def _run(self, request_id, **_):
        parent = SdkParentRequest.create(algorithm_name="older", request_id=request_id)
        return Submitted(await self._scheduler.create_run({"n": 1}, self._child, parent_request=parent))


if __name__ == "__main__":
    asyncio.run(Nexus.create().use_algorithm(Delegate).inject_payload(Delegation).activate())
