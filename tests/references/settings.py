import typer

from nexus.cli.main import app
from nexus.settings import Settings, flag
from tests.references.markdown import code, table

FLAGS = [flag(name) for name in Settings.model_fields]


def blocks():
    nexus = typer.main.get_group(app)
    options = {
        each.opts[0]: each for name in ("serve", "worker") for each in nexus.get_command(None, name).params
    }
    yield "# Settings"
    yield "Each setting can be [a flag, a variable or a key in a file](../how-to/run-a-server.md#settings)."
    yield table(
        ["Flag", "Default", "Meaning"],
        (
            [code(name), code(shown) if (shown := options[name].show_default) else "", options[name].help]
            for name in FLAGS
        ),
    )
