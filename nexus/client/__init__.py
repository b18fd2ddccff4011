"""Submit runs to Nexus and await them, with `Client` or `AsyncClient`. In an algorithm, see `current_run`."""

from nexus.client.algorithm import CurrentRun, current_run
from nexus.client.asynchronous import AsyncClient, AsyncRun, AsyncSchedule, AsyncSweep
from nexus.client.errors import Refused, RunFailed
from nexus.client.functions.env import Env
from nexus.client.models import Failure, PoolInfo, RunInfo, RunnerInfo, RunOptions
from nexus.client.synchronous import Client, Run, Schedule, Sweep
from nexus.errors import NexusError, Unavailable
from nexus.runner.data.files import File
from nexus.runs.schedules.views import ScheduleInfo, TickInfo

__all__ = [
    "AsyncClient",
    "AsyncRun",
    "AsyncSchedule",
    "AsyncSweep",
    "Client",
    "CurrentRun",
    "Env",
    "Failure",
    "File",
    "NexusError",
    "PoolInfo",
    "Refused",
    "Run",
    "RunFailed",
    "RunInfo",
    "RunOptions",
    "RunnerInfo",
    "Schedule",
    "ScheduleInfo",
    "Sweep",
    "TickInfo",
    "Unavailable",
    "current_run",
]

# A pickled function finds these by their module, and a runner without Nexus offers only this one.
for _each in (Client, CurrentRun, Env, File, current_run):
    _each.__module__ = __name__
