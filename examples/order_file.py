"""Reads a day's orders from a CSV file, as a spreadsheet saves it."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path

COLUMNS = ("order", "district", "latitude", "longitude", "weight_kg", "unload_minutes")
RANGES = {"latitude": (-90, 90), "longitude": (-180, 180), "weight_kg": (0, 1e5), "unload_minutes": (0, 1440)}


@dataclass(frozen=True)
class Order:
    order: str
    district: str
    latitude: float
    longitude: float
    weight_kg: float
    unload_minutes: float


def read_orders(path: Path) -> list[Order]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"Cannot read {path} as UTF-8 text: {error}") from None
    for separator in ",;\t|":
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for row in rows:  # Anything above the header is a title.
            header = ["_".join(cell.lower().replace("-", " ").split()) for cell in row]
            if set(COLUMNS) <= set(header):
                return [
                    _order(dict(zip(header, row, strict=False)), f"{path}, line {rows.line_num}")
                    for row in rows
                    if "".join(row).strip()
                ]
    raise ValueError(f"{path} has no header line with the columns {', '.join(COLUMNS)}.")


def _order(cells: dict[str, str], place: str) -> Order:
    numbers = {}
    for column, (low, high) in RANGES.items():
        text = cells.get(column, "").strip()
        try:
            numbers[column] = float(text.replace(",", "."))
        except ValueError:
            numbers[column] = math.nan
        if not low <= numbers[column] <= high:
            raise ValueError(f"{place}: {column} is {text!r}, not a number from {low:g} to {high:g}.")
        if column == "weight_kg" and len(text.partition(",")[2]) == 3:
            raise ValueError(f"{place}: the comma in {column} {text!r} could mark thousands or decimals.")
    return Order(cells.get("order", "").strip(), cells.get("district", "").strip(), **numbers)
