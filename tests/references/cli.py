import typer
from typer.core import TyperArgument, TyperGroup

from nexus.cli.main import app
from tests.references.markdown import code, table
from tests.references.settings import FLAGS

CONNECTION = ["--url", "--token"]


def commands(group, prefix):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if not isinstance(command, TyperGroup) or command.invoke_without_command:
            yield f"{prefix} {name}", command
        if isinstance(command, TyperGroup):
            yield from commands(command, f"{prefix} {name}")


def spelling(parameter):
    if isinstance(parameter, TyperArgument):
        name = (parameter.metavar or parameter.name.upper()).strip("[].") + "…" * (parameter.nargs == -1)
        return name if parameter.required else f"[{name}]"
    return parameter.opts[0]


def default_of(parameter):
    is_shown = parameter.show_default and parameter.default not in (None, False, "", [], ())
    return code(parameter.default) if is_shown else ""


def described(title, command):
    names = [spelling(each) for each in command.params]
    settings = [each for each in names if each in FLAGS] if "--config" in names else []
    calls_server = set(CONNECTION) <= set(names)
    shared = ["--json", *settings, *["--config"] * bool(settings), *CONNECTION * calls_server]
    arguments = [spelling(each) for each in command.params if isinstance(each, TyperArgument)]
    yield "## " + code(" ".join([title, *arguments, *["[--json]"] * ("--json" in names)]))
    yield " ".join(command.help.split()) + " It calls a server." * calls_server
    if settings:
        some = code(*settings) if len(settings) < len(FLAGS) / 2 else "those that `--help` lists"
        yield f"It takes `--config`, and of the [settings](settings.md), {some}."
    rows = [
        [
            code(name) if name in arguments else code(*each.opts, *each.secondary_opts),
            default_of(each),
            each.help or "",
        ]
        for name, each in zip(names, command.params, strict=True)
        if name not in shared and (each.help or name not in arguments)
    ]
    if rows:
        yield table(["", "Default", "Meaning"], rows)


def blocks():
    yield "# Commands"
    yield "Commands that call a server also take `--url` and `--token`. See [Command line](command-line.md)."
    for title, command in commands(typer.main.get_group(app), "nexus"):
        yield from described(title, command)
