"""Finds a round trip for each row of a workbook. All rows share one table of distances, of 200 MB.

python routes.py    # Writes made-up inputs: trips.xlsx and distances.npy.
nexus run routes.py:solve --each trips.xlsx --attach distances=distances.npy -r numpy --wait
"""

from pathlib import Path

import numpy

PLACES = 7072


def solve(depot: int, stops: int, distances: Path) -> dict[str, object]:
    """Go to the nearest place that has not been visited, and in the end back to the depot."""
    table, route = numpy.load(distances, mmap_mode="r"), [depot]
    for _ in range(stops):
        onward = numpy.array(table[route[-1]])
        onward[route] = numpy.inf
        route.append(int(onward.argmin()))
    return {"km": round(float(table[route, [*route[1:], depot]].sum()), 1), "route": route}


def write_inputs() -> None:
    import xlsxwriter

    x, y = numpy.random.default_rng(0).uniform(0, 300, (2, PLACES)).astype("float32")
    numpy.save("distances.npy", numpy.hypot(x[:, None] - x, y[:, None] - y))
    with xlsxwriter.Workbook("trips.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for number, row in enumerate([("depot", "stops"), *((depot, 5 + depot % 7) for depot in range(40))]):
            sheet.write_row(number, 0, row)


if __name__ == "__main__":
    write_inputs()
