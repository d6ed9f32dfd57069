"""Placement groups."""

import math
from collections.abc import Mapping
from typing import Any

import ray


def count_fits(resources: Mapping[str, float], needs: Mapping[str, float]) -> float:
    """How many workers with these `needs` fit; infinitely many, if they need nothing."""
    # Ray counts in ten-thousandths. With floats, 1 // 0.1 would be 9.
    fits = (
        round(resources.get(kind, 0) * 1e4) // max(round(amount * 1e4), 1)
        for kind, amount in needs.items()
        if amount
    )
    return min(fits, default=math.inf)


def create_placement_group(
    resources_per_bundle: Mapping[str, float], num_bundles: int, pg_timeout: float, pg_strategy: str
) -> tuple[Any, list[dict[str, float]]]:
    """A placement group that is ready, and its bundles. Raises TimeoutError."""
    bundles = [dict(resources_per_bundle) for _ in range(num_bundles)]
    group = ray.util.placement_group(bundles, pg_strategy)
    try:
        if group.wait(pg_timeout):
            return group, bundles
        raise TimeoutError(
            f"Ray has not found {num_bundles} times {resources_per_bundle} within {pg_timeout:g} "
            f"s, which is placement_group_timeout_s; it has {ray.available_resources()} free"
        )
    except BaseException:
        ray.util.remove_placement_group(group)
        raise
