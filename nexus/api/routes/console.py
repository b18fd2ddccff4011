"""Serves the console's files. They hold no data, so they need no token."""

from fastapi import APIRouter, Response

from nexus.api.auth.policy import open_to_all
from nexus.console import assets
from nexus.errors import NotFound

router = APIRouter(include_in_schema=False)

_HEADERS = {
    # With trusted types and no policy, the browser refuses to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@router.get("/")
@open_to_all
async def show_console() -> Response:
    return await send_asset("index.html")


@router.get("/console/{file}")
@open_to_all
async def send_asset(file: str) -> Response:
    if file not in assets():
        raise NotFound("The console has no such file.")
    content, media_type = assets()[file]
    return Response(content, media_type=media_type, headers=_HEADERS)
