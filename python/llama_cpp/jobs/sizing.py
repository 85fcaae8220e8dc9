"""How many actors a cluster gets, and what each of them reserves."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from ..errors import ArgumentError


class Share(NamedTuple):
    """What a node has, or what an actor takes."""

    n_cpus: int
    n_gpus: float


def _n_fitting(node: Share, share: Share) -> int:
    by_cpus = node.n_cpus // share.n_cpus
    return min(by_cpus, int(node.n_gpus / share.n_gpus + 1e-6)) if share.n_gpus else by_cpus


def shares(
    nodes: Sequence[Share], n_actors: int | None, n_cpus: int | None, n_gpus: float | None, *, may_grow: bool
) -> list[Share]:
    """One for each actor. By default a GPU gets an actor, or in a cluster with none, a node does."""
    if n_gpus is None:
        n_gpus = 1 if any(node.n_cpus and node.n_gpus for node in nodes) else 0
    least = Share(n_cpus or 1, n_gpus)
    usable = [node for node in nodes if _n_fitting(node, least)]
    if not usable:
        if may_grow and n_actors and n_cpus:  # an autoscaler may add the nodes
            return [least] * n_actors
        raise ArgumentError(
            f"No node of the cluster has {least.n_cpus} CPU(s) and {n_gpus:g} GPU(s) for an actor. "
            "Lower -t or --gpus-per-actor." + may_grow * " To wait for more nodes, give both --actors and -t."
        )
    if n_actors and not n_cpus:
        sizes = range(max(node.n_cpus for node in usable), 0, -1)
        fitting = (n for n in sizes if sum(_n_fitting(node, Share(n, n_gpus)) for node in usable) >= n_actors)
        n_cpus = next(fitting, 1)
    found = []
    for node in usable:
        count = _n_fitting(node, Share(n_cpus or 1, n_gpus)) if n_cpus or n_gpus else 1
        found += [Share(n_cpus or node.n_cpus // count, n_gpus)] * count
    # The largest go first, or a small one might take their node.
    return list(islice(cycle(sorted(found, reverse=True)), n_actors or len(found)))
