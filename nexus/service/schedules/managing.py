"""Creates, pauses and deletes schedules, for callers and for manifests."""

from collections.abc import Mapping
from typing import Any

import msgspec
from pydantic import TypeAdapter, ValidationError

from nexus.access.destinations import check_notify
from nexus.access.rights import Caller, Role, delegated_grants_of
from nexus.errors import Conflict, Forbidden, InvalidRequest, NotFound
from nexus.runs.accounting.changes import Change, FieldChange, differences
from nexus.runs.schedules.cron import check_expression, check_zone
from nexus.runs.schedules.records import MAX_PARAMETERS_BYTES, Definition, Schedule
from nexus.runtime.context import Context
from nexus.service.schedules.owners import Owners
from nexus.service.schedules.submitting import submission_of
from nexus.service.submit.intake import Intake
from nexus.service.submit.preparation import require_right
from nexus.store.database import Transaction
from nexus.store.queries import schedules
from nexus.store.queries.fleet import changes
from nexus.store.queries.outputs import files as file_queries
from nexus.store.transitions import files
from nexus.templates.fields import Name, faults_of

KIND = "schedule"
MAX_PER_OWNER = 20_000

_NAME = TypeAdapter(Name)


def schedule_to_read(context: Context, caller: Caller, name: str) -> Schedule:
    schedule = context.database.read(schedules.get, name) if name.isprintable() else None
    if schedule is None:
        raise NotFound(f"There is no schedule {name[:253]}. `nexus schedule list` shows the names.")
    if not _holds(caller, Role.VIEWER, schedule):
        raise Forbidden(f"{caller} may not read schedule {name}.")
    return schedule


def schedule_to_change(context: Context, caller: Caller, name: str) -> Schedule:
    if not may_change(caller, schedule := schedule_to_read(context, caller, name)):
        raise Forbidden(f"{caller} may not change schedule {name}.")
    return schedule


def may_change(caller: Caller, schedule: Schedule) -> bool:
    return _holds(caller, Role.SUBMITTER if caller.name == schedule.owner else Role.OPERATOR, schedule)


def define(
    context: Context, intake: Intake, caller: Caller, name: str, definition: Definition, *, replace: bool
) -> Schedule:
    """The definition is checked like a submission, so that a slip shows now and not at night."""
    _check(name, definition)
    require_right(caller, definition.algorithm, definition.queue)
    if definition.notify:
        check_notify(definition.notify, context.destinations, caller)
    trial = intake.preparer(caller, None).prepare("", submission_of(name, definition), keep=False)
    now, grants = context.database.clock(), delegated_grants_of(caller.grants)
    document = msgspec.json.encode(definition).decode()
    wanted = Schedule(
        "", name, document, definition.algorithm, trial.queue, caller.name, grants, False, now,
        confirmed_grants=grants, confirmed_at=now,
    )  # fmt: skip

    def store(tx: Transaction) -> Schedule:
        earlier = schedules.lock(tx, [name]).get(name)
        if earlier and earlier.is_deleted:
            schedules.delete(tx, name)
            earlier = None
        if earlier:
            _require_replaceable(earlier, wanted, replace)
        elif schedules.count_owned_by(tx, caller.name) >= MAX_PER_OWNER:
            raise InvalidRequest(f"A caller may have {MAX_PER_OWNER:,} schedules.")
        if not (stored := schedules.put(tx, earlier, wanted)):
            raise Conflict(f"Another request has just made a schedule {name}.")
        files.keep_for_schedule(tx, stored.id, file_queries.owner_of(caller), trial.files)
        if fields := differences(earlier and _fields(earlier), _fields(stored)):
            changes.record(tx, Change(caller.name, "edit" if earlier else "create", KIND, name, fields))
        return stored

    return context.write(store)


def pause(context: Context, caller: Caller, schedule: Schedule) -> None:
    def apply(tx: Transaction) -> None:
        if _locked(tx, schedule).due_at is not None:
            reason = f"Paused by {caller.name}." if caller.name else "Paused."
            schedules.change(tx, {schedule.name: {"due_at": None, "pause_reason": reason}})
            changes.record(
                tx,
                Change(caller.name, "pause", KIND, schedule.name, [FieldChange("state", "active", "paused")]),
            )

    context.write(apply)


def resume(context: Context, owners: Owners, caller: Caller, schedule: Schedule) -> None:
    """The ticks of the pause are left out. A backfill can submit them."""
    if caller.name == schedule.owner:  # This request shows the owner's rights.
        context.write(schedules.confirm_owner, str(caller.name), delegated_grants_of(caller.grants))
    owners.lookup()(schedule_to_read(context, caller, schedule.name))

    def apply(tx: Transaction) -> None:
        if (locked := _locked(tx, schedule)).due_at is None:
            due_at = schedules.first_due_at(tx, locked.definition)
            schedules.change(
                tx, {schedule.name: {"due_at": due_at, "pause_reason": None, "last_outcome": None}}
            )
            changes.record(
                tx,
                Change(
                    caller.name, "resume", KIND, schedule.name, [FieldChange("state", "paused", "active")]
                ),
            )

    context.write(apply)


def delete(context: Context, caller: Caller, schedule: Schedule) -> None:
    """Delete the schedule but not its runs. A manifest that has waited for the name then takes it."""
    if schedule.is_from_manifest:
        raise Conflict(f"Schedule {schedule.name} comes from a manifest. Delete that, or pause the schedule.")

    def apply(tx: Transaction) -> None:
        changes.lock_manifests(tx)
        locked = _locked(tx, schedule)
        schedules.delete(tx, locked.name)
        files.detach(tx, [locked.id])
        changes.record(
            tx, Change(caller.name, "delete", KIND, locked.name, differences(_fields(locked), None))
        )
        apply_manifests(tx, {locked.name: changes.stored_manifest(tx, KIND, locked.name)})

    context.write(apply)


def apply_manifests(tx: Transaction, specs: Mapping[str, dict[str, Any] | None]) -> None:
    """Follow these changes of manifests. A broken one has its last good fields, if it ever had any."""
    stored = schedules.lock(tx, specs)
    for name, spec in specs.items():
        if (earlier := stored.get(name)) and not earlier.is_from_manifest:
            continue
        if spec is None:
            schedules.change(tx, {name: {"is_deleted": True, "due_at": None}})
        elif "cron" in spec:
            document = msgspec.json.encode(
                {key: value for key, value in spec.items() if key != "problems"}
            ).decode()
            queue = spec.get("queue") or (
                earlier.queue if earlier and earlier.algorithm == spec["algorithm"] else None
            )
            wanted = Schedule(
                "", name, document, spec["algorithm"], queue, f"{KIND}:{name}", None, True, tx.now
            )
            schedules.put(tx, earlier, wanted)


def _check(name: str, definition: Definition) -> None:
    try:
        _NAME.validate_python(name)
    except ValidationError as error:
        raise InvalidRequest(f"A schedule's name is refused: {faults_of(error, '')[0][1]}") from None
    for field, check, value in (
        ("cron", check_expression, definition.cron),
        ("timeZone", check_zone, definition.time_zone),
    ):
        try:
            check(value)
        except ValueError as error:
            raise InvalidRequest(f"`{field}`: {error}" + "." * (not str(error).endswith("?"))) from None
    if len(definition.parameters) > MAX_PARAMETERS_BYTES:
        raise InvalidRequest(
            f"A schedule's parameters may take {MAX_PARAMETERS_BYTES:,} bytes. Attach more as a file."
        )


def _require_replaceable(earlier: Schedule, wanted: Schedule, replace: bool) -> None:
    """Only its owner may replace a schedule, since the new definition would run under the owner's name."""
    if earlier.is_from_manifest:
        raise Conflict(f"Schedule {earlier.name} comes from a manifest. Edit that, or choose another name.")
    if earlier.owner != wanted.owner:
        raise Conflict(f"Someone else has a schedule {earlier.name}. Choose another name.")
    if not replace and earlier.document != wanted.document:
        raise Conflict(f"There is already a schedule {earlier.name}. To change it, ask to replace it.")


def _holds(caller: Caller, role: Role, schedule: Schedule) -> bool:
    """A schedule whose queue is not yet known is for callers who may use every queue."""
    return caller.holds(role, schedule.algorithm, schedule.queue or "")


def _locked(tx: Transaction, schedule: Schedule) -> Schedule:
    locked = schedules.lock(tx, [schedule.name]).get(schedule.name)
    if locked is None or locked.is_deleted or locked.id != schedule.id:
        raise NotFound(f"Schedule {schedule.name} has just been deleted.")
    return locked


def _fields(schedule: Schedule) -> dict[str, Any]:
    """Parameters are shown as text, which keeps every digit of a number."""
    definition = schedule.definition
    texts = {
        name: bytes(getattr(definition, name)).decode() for name in ("parameters", "custom_configuration")
    }
    blank = msgspec.structs.replace(definition, **dict.fromkeys(texts))
    overrides = None if texts["custom_configuration"] == "null" else texts["custom_configuration"]
    fields: dict[str, Any] = msgspec.to_builtins(blank)
    return fields | {
        "parameters": texts["parameters"],
        "customConfiguration": overrides,
        "requirements": list(definition.requirements) or None,
    }
