"""What `nexus doctor` prints."""

import msgspec
import typer

from nexus.cli.output import say, say_json
from nexus.doctor.examination import examine
from nexus.doctor.findings import Grade
from nexus.redaction import without_credentials
from nexus.settings import Settings

EXIT_FAILURES = 1
_MARKS = {Grade.OK: "ok", Grade.WARNING: "WARN", Grade.FAILURE: "FAIL"}


def run_doctor(settings: Settings, *, as_json: bool) -> None:
    findings = []
    for raw in examine(settings):
        finding = msgspec.structs.replace(raw, detail=without_credentials(" ".join(raw.detail.split())))
        findings.append(finding)
        if not as_json:
            fix = f"\n      Fix: {finding.fix}" if finding.fix else ""
            say(f"{_MARKS[finding.grade]:<6}{finding.check}: {finding.detail}{fix}")
    if as_json:
        say_json(msgspec.json.encode(findings))
    if any(finding.grade is Grade.FAILURE for finding in findings):
        raise typer.Exit(EXIT_FAILURES)
