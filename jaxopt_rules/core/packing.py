"""Small leaves of one kind, stacked so that each stage runs one kernel for all of them.

A packed state has `None` in its slots for those leaves, and one more entry,
`{"stacks": {name: {"members": {path as JSON: None}, "arrays": {stage: {slot: stack}}}}}`.
It so describes itself, and can be unpacked without the weights.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_rules.core.plan import Plan, Unit
from jaxopt_rules.core.trees import Flat, Path

STACKS = "stacks"

_LARGEST_LEAF = 4096
# Each position in a stack needs its own kernel to be read back, which is slow to compile.
_TALLEST = 16

# For each slot, such as ("adam", "mean"), its array for each leaf.
Slots = dict[Path, dict[Path, Any]]


def likeness(unit: Unit) -> Any:
    return unit.shape, unit.dtype, unit.placements, unit.selected_by


def pack(plan: Plan, slots: Slots) -> dict[str, Any]:
    """Move the arrays of packable leaves out of `slots`, and return their stacks."""
    alike = defaultdict(list)
    for unit in plan.units:
        is_ours = not any(placement.stage.foreign for placement in unit.placements)
        has_memory = any(unit.path in arrays for arrays in slots.values())
        if unit.options.pack and is_ours and has_memory and math.prod(unit.shape) <= _LARGEST_LEAF:
            weight = plan.weights.leaves[unit.path]
            alike[likeness(unit), jax.typeof(weight).update(weak_type=False)].append(unit.path)
    stacks: dict[str, Any] = {}
    for paths in alike.values():
        for start in range(0, len(paths) - 1, _TALLEST):
            members = sorted(paths[start : start + _TALLEST])
            arrays: dict[str, Any] = {}
            for (*stage, slot), by_path in slots.items():
                if members[0] in by_path:
                    place = arrays.setdefault(stage[0], {}) if stage else arrays
                    place[slot] = jnp.stack([by_path.pop(path) for path in members])
            names = dict.fromkeys(map(json.dumps, members))
            stacks[f"stack_{len(stacks)}"] = {"members": names, "arrays": arrays}
    return stacks


def pruned(tree: Any) -> Any:
    """`None` for each subtree with no array left: a call pays for every node, full or empty."""

    def is_empty(node: Any) -> bool:
        return not jax.tree.leaves(node)

    return jax.tree.map(lambda node: None if is_empty(node) else node, tree, is_leaf=is_empty)


@dataclass
class Stack:
    name: str
    members: list[Path]
    arrays: dict[Path, jax.Array]

    @property
    def path(self) -> Path:
        return STACKS, self.name, "arrays"


def stacks_of(state: Mapping[str, Any]) -> Iterator[Stack]:
    stacks = state.get(STACKS)
    for name, stack in stacks.items() if isinstance(stacks, Mapping) else ():
        members = sorted(tuple(json.loads(member)) for member in stack["members"])
        yield Stack(name, members, Flat(stack["arrays"]).arrays)


def unpacked(state: Mapping[str, Any]) -> dict[Path, Any]:
    """The state's arrays by path, as they would be without `pack`."""
    arrays = {path: array for path, array in Flat(state).arrays.items() if path[0] != STACKS}
    for stack in stacks_of(state):
        for slot, stacked in stack.arrays.items():
            paths = [slot + member for member in stack.members]
            arrays |= zip(paths, jnp.unstack(stacked), strict=True)
    return arrays


def repacked(like: Mapping[str, Any], arrays: Mapping[Path, Any]) -> Any:
    """The inverse of `unpacked`, into the structure of the state `like`."""
    flat = Flat(like)
    values = {path: arrays[path] for path in flat.arrays if path[0] != STACKS}
    for stack in stacks_of(like):
        for slot in stack.arrays:
            values[stack.path + slot] = jnp.stack([arrays[slot + path] for path in stack.members])
    return flat.replace(values)
