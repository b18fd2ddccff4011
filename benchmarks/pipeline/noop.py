"""The baseline for accepts: a route that does nothing, under the server's own uvicorn settings."""

import sys

import uvicorn
from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from nexus.server.serve import UVICORN_OPTIONS


async def do_nothing(request: Request) -> Response:
    return Response(status_code=202)


if __name__ == "__main__":
    app = FastAPI()
    app.add_route("/noop", do_nothing, methods=["POST"])
    uvicorn.run(app, port=int(sys.argv[1]), **UVICORN_OPTIONS)
