"""`make demo`: starts a throwaway server, runs each example with the `nexus` command, and stops."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import Any

NEXUS = [sys.executable, "-m", "nexus"]
TEXT = "A run is stored before it is accepted, and a run that is accepted is never lost."


def main() -> None:
    # Settings meant for a real server must not reach this one.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NEXUS_")}
    environment["PATH"] = (
        # This Python can import `nexus.client`.
        f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    )
    with tempfile.TemporaryDirectory() as data, Path(data, "log").open("w") as log:
        flags = ["--templates", str(Path(__file__).parent), "--data", data, "--port", "0"]
        with subprocess.Popen([*NEXUS, "serve", *flags], stderr=log, env=environment) as server:
            try:
                tour(environment | {"NEXUS_URL": address_of(server, Path(log.name))})
            finally:
                server.terminate()
    print("\nTo keep a server running and submit runs of your own: make serve")


def tour(environment: dict[str, str]) -> None:
    def nexus(*arguments: str) -> str:
        print(f"\n$ nexus {shlex.join(arguments)}", flush=True)
        command = [*NEXUS, *arguments]
        return subprocess.run(command, env=environment, check=True, text=True, stdout=subprocess.PIPE).stdout

    show_routes(json.loads(nexus("submit", "route-optimiser", "-p", "capacity_kg=1200", "--wait")))
    best = json.loads(nexus("submit", "best-routes", "-p", "tries=6", "--wait"))
    print("Child runs:", ", ".join(f"seed {seed}: {km} km" for seed, km in best["km_by_seed"].items()))
    print(f"The best is seed {best['seed']}: {len(best['routes'])} vans, {best['total_km']} km.")
    if shutil.which("curl"):
        print(nexus("submit", "word-frequency", "-p", f"text={TEXT}", "--wait"), end="")
    else:
        print("\nThe shell example needs curl, which is not installed.")
    print(nexus("list"), end="")


def show_routes(plan: dict[str, Any]) -> None:
    print(f"{plan['orders']} orders on {len(plan['routes'])} vans, {plan['total_km']} km in all.")
    for van, route in enumerate(plan["routes"], start=1):
        figures = f"{route['km']} km, {route['minutes']} min, {route['load_kg']} kg"
        print(f"Van {van}: {figures}; {', '.join(route['districts'])}")
        stops = " > ".join(["depot", *route["stops"], "depot"])
        print(textwrap.indent(textwrap.fill(stops, 100, break_on_hyphens=False), "    "))


def address_of(server: subprocess.Popen[bytes], log: Path) -> str:
    while not (listening := re.search(r"listening .* url=(\S+)\s", log.read_text())):
        if server.poll() is not None:
            sys.exit(f"The server did not start:\n{log.read_text()}")
        time.sleep(0.05)
    return listening[1]


if __name__ == "__main__":
    main()
