"""The routes that sort, filter and plot a sweep's parameters and results."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from nexus.api.auth.policy import caller_of, reads_runs
from nexus.api.long_calls import counted_as
from nexus.api.openapi import PROBLEMS, documented
from nexus.api.responses import json_response
from nexus.api.routes.sweeps import MAX_ROWS, SWEEPS_PATH
from nexus.api.services import services_of
from nexus.api.slots import LongCall
from nexus.runs.stages import Status
from nexus.service import sweeps
from nexus.service.sweep_table.models import Plot, TablePage, Wanted

router = APIRouter(tags=["sweeps"], responses=PROBLEMS, dependencies=[counted_as(LongCall.TABLE)])


def _wanted(
    request: Request,
    sweep: str,
    where: Annotated[
        list[str] | None,
        Query(
            max_length=20,
            description="A condition such as `result.score>0.9`. `~` is `contains`. May be repeated.",
        ),
    ] = None,
    status: Annotated[list[Status] | None, Query()] = None,
) -> Wanted:
    caller = caller_of(request)
    return Wanted(
        sweeps.named(services_of(request).context, caller, sweep), caller, where or (), status or ()
    )


Rows = Annotated[Wanted, Depends(_wanted)]


@router.get(SWEEPS_PATH + "/{sweep}/table", **documented(TablePage))
@reads_runs
def show_table(
    request: Request,
    wanted: Rows,
    sort: Annotated[
        str, Query(description="A column, `row` or `status`. With `-` in front, descending.")
    ] = "row",
    offset: Annotated[int, Query(ge=0, le=MAX_ROWS)] = 0,
    limit: Annotated[int, Query(ge=0, le=200)] = 50,
) -> Response:
    """Returns a page of the sweep's rows, with a cell for each parameter and each part of the result."""
    return json_response(services_of(request).tables.page(wanted, sort, offset, limit))


@router.get(SWEEPS_PATH + "/{sweep}/plot", **documented(Plot))
@reads_runs
def show_plot(request: Request, wanted: Rows, x: str, y: str) -> Response:
    """Returns the points of one column of the sweep's table against another."""
    return json_response(services_of(request).tables.plot(wanted, x, y))
