"""Plans van routes for a day's deliveries, within each van's load and each driver's shift.

Routes are built with the savings method of Clarke and Wright, and then untangled by 2-opt. A seed
other than 0 perturbs the savings, so that different seeds explore different plans.
"""

import math
import random
from dataclasses import dataclass, fields
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

from order_file import Order, read_orders
from run_io import run

DEPOT = Order("depot", "", latitude=55.6565, longitude=12.4400, weight_kg=0, unload_minutes=0)
EARTH_RADIUS_KM = 6371
ROAD_FACTOR = 1.3  # Streets are longer than straight lines.
SPEED_KM_PER_HOUR = 28

Route = list[int]  # A route is the indexes of its stops. The depot is stop 0, and is left out.


@dataclass(frozen=True)
class Parameters:
    orders: str = "orders.csv"
    capacity_kg: float = 1200
    shift_minutes: float = 300
    seed: int = 0

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Parameters":
        known = [field.name for field in fields(cls)]
        for name, value in given.items():
            if name not in known:
                raise ValueError(f"There is no parameter {name!r}. There are: {', '.join(known)}.")
            if type(value) not in ((str,) if name == "orders" else (int, float)):
                raise ValueError(f"{name} must be {'a file name' if name == 'orders' else 'a number'}.")
        return cls(**given)


class Planner:
    def __init__(self, orders: list[Order], parameters: Parameters) -> None:
        self.stops = [DEPOT, *orders]
        self.parameters = parameters
        self.km = [[road_km(a, b) for b in self.stops] for a in self.stops]

    def length(self, route: Route) -> float:
        return sum(self.km[a][b] for a, b in pairwise([0, *route, 0]))

    def load(self, route: Route) -> float:
        return sum(self.stops[stop].weight_kg for stop in route)

    def minutes(self, route: Route) -> float:
        unloading = sum(self.stops[stop].unload_minutes for stop in route)
        return self.length(route) / SPEED_KM_PER_HOUR * 60 + unloading

    def fits(self, route: Route) -> bool:
        limits = self.parameters
        return self.load(route) <= limits.capacity_kg and self.minutes(route) <= limits.shift_minutes

    def plan(self) -> list[Route]:
        route_of = {stop: [stop] for stop in range(1, len(self.stops))}
        for stop, route in route_of.items():
            if not self.fits(route):
                raise ValueError(f"Order {self.stops[stop].order} alone exceeds a van's load or a shift.")
        for a, b in self.pairs_by_saving():
            first, second = route_of[a], route_of[b]
            if first is second or a not in (first[0], first[-1]) or b not in (second[0], second[-1]):
                continue
            joined = (first if first[-1] == a else first[::-1]) + (second if second[0] == b else second[::-1])
            if self.fits(joined):
                route_of.update(dict.fromkeys(joined, joined))
        return [self.untangle(route) for stop, route in route_of.items() if route[0] == stop]

    def pairs_by_saving(self) -> list[tuple[int, int]]:
        """Sort pairs of stops by the distance saved by driving straight between them, not via the depot."""
        chance = random.Random(self.parameters.seed)
        detour_weight = chance.uniform(0.6, 1.8) if self.parameters.seed else 1
        km = self.km
        return sorted(
            combinations(range(1, len(self.stops)), 2),
            key=lambda pair: detour_weight * km[pair[0]][pair[1]] - km[0][pair[0]] - km[0][pair[1]],
        )

    def untangle(self, route: Route) -> Route:
        tour, km, improved = [0, *route, 0], self.km, True
        while improved:
            improved = False
            for i, j in combinations(range(1, len(tour) - 1), 2):
                before, first, last, after = tour[i - 1], tour[i], tour[j], tour[j + 1]
                if km[before][last] + km[first][after] < km[before][first] + km[last][after] - 1e-9:
                    tour[i : j + 1] = reversed(tour[i : j + 1])
                    improved = True
        return tour[1:-1]


def road_km(a: Order, b: Order) -> float:
    north = math.radians(b.latitude - a.latitude)
    east = math.radians(b.longitude - a.longitude) * math.cos(math.radians((a.latitude + b.latitude) / 2))
    return math.hypot(north, east) * EARTH_RADIUS_KM * ROAD_FACTOR


def optimise(given: dict[str, Any]) -> dict[str, Any]:
    parameters = Parameters.of(given)
    planner = Planner(read_orders(Path(parameters.orders)), parameters)
    routes = planner.plan()
    return {
        "seed": parameters.seed,
        "orders": len(planner.stops) - 1,
        "total_km": round(sum(map(planner.length, routes)), 1),
        "routes": [
            {
                "km": round(planner.length(route), 1),
                "minutes": round(planner.minutes(route)),
                "load_kg": round(planner.load(route), 1),
                "districts": list(dict.fromkeys(planner.stops[stop].district for stop in route)),
                "stops": [planner.stops[stop].order for stop in route],
            }
            for route in routes
        ],
    }


if __name__ == "__main__":
    run(optimise)
