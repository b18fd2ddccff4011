"""An algorithm built on the official SDK: the mean of some numbers."""

import asyncio
from dataclasses import dataclass

import pandas
from adapta.metrics import MetricsProvider
from injector import inject
from nexus_client_sdk.nexus.abstractions.algorithm_cache import InputCache
from nexus_client_sdk.nexus.abstractions.logger_factory import LoggerFactory
from nexus_client_sdk.nexus.abstractions.nexus_object import AlgorithmResult
from nexus_client_sdk.nexus.algorithms import MinimalisticAlgorithm
from nexus_client_sdk.nexus.core.app_core import Nexus
from nexus_client_sdk.nexus.input.payload_reader import AlgorithmPayload


@dataclass
class Numbers(AlgorithmPayload):
    values: list[float]


@dataclass
class Mean(AlgorithmResult):
    value: float

    def result(self):
        return pandas.DataFrame({"mean": [self.value]})

    def to_kwargs(self):
        return {}


class Average(MinimalisticAlgorithm):
    @inject
    def __init__(
        self,
        metrics_provider: MetricsProvider,
        logger_factory: LoggerFactory,
        cache: InputCache,
        payload: Numbers,
    ):
        super().__init__(metrics_provider, logger_factory, cache=cache, configuration=None)
        self._values = payload.values

    async def _context_open(self):
        pass

    async def _context_close(self):
        pass

    async def _run(self, **_):
        return Mean(sum(self._values) / len(self._values))


async def main():
    await Nexus.create().activate()


if __name__ == "__main__":
    asyncio.run(main())
