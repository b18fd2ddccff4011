from enum import StrEnum

from msgspec import Struct


class Grade(StrEnum):
    OK = "ok"
    WARNING = "warning"  # Runs get done, but something is degraded or may not be meant.
    FAILURE = "failure"


class Finding(Struct, frozen=True):
    check: str
    grade: Grade
    detail: str
    fix: str | None = None


def fine(check: str, detail: str) -> Finding:
    return Finding(check, Grade.OK, detail)


def warning(check: str, detail: object, fix: str) -> Finding:
    return Finding(check, Grade.WARNING, str(detail), fix)


def failure(check: str, detail: object, fix: str) -> Finding:
    return Finding(check, Grade.FAILURE, str(detail), fix)
