from nexus.cli.main import app

app(prog_name="nexus")
