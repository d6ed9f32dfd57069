"""A Ray cluster's nodes, by name."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

HEAD_RESOURCE = "node:__internal_head__"

Node = dict[str, Any]  # An entry of `ray.nodes()`.


def nodes_by_name() -> dict[str, Node]:
    """The live nodes by address. A node that shares the head's address also has its id."""
    nodes = [node for node in ray.nodes() if node["alive"]]
    heads = {node["NodeManagerAddress"] for node in nodes if HEAD_RESOURCE in node["Resources"]}
    named = {}
    for node in nodes:
        address = node["NodeManagerAddress"]
        is_beside_head = address in heads and HEAD_RESOURCE not in node["Resources"]
        named[f"{address}-{node['NodeID'][:8]}" if is_beside_head else address] = node
    return named


def find_node(name: str) -> Node | None:
    """The live node with this name in `nodes_by_name`, host name, or resource `node:NAME`."""
    nodes = nodes_by_name()
    matches = (
        node
        for node in nodes.values()
        if name == node["NodeManagerHostname"] or f"node:{name}" in node["Resources"]
    )
    return nodes.get(name) or next(matches, None)


def call_on(node_id: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Starts a task that needs no free resources, and returns its reference."""
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(function).options(num_cpus=0, scheduling_strategy=there).remote(*arguments)
