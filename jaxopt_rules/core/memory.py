"""The state during a step: checked on the way in, and handed back in the same structure."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_rules.core import packing
from jaxopt_rules.core import state as states
from jaxopt_rules.core.plan import Plan
from jaxopt_rules.core.trees import Flat, Path, label, quoted
from jaxopt_rules.hyper import clock as clocks


class Memory:
    """`slots` holds the leaves' arrays, and `stages` each stage's scalars or optax state."""

    def __init__(self, state: states.State, plan: Plan, has_weights: bool) -> None:
        states.check_stages(state, plan.placements)
        self._state, self.clock = state, state[states.CLOCK]
        self.stacks = list(packing.stacks_of(state))
        self.stages = {
            p.name: state[p.name] if p.stage.foreign else dict(state[p.name])
            for p in plan.placements
            if states.has_memory(p)
        }
        types = states.slot_types(plan)
        stacked = any((states.MASTER,) in stack.arrays for stack in self.stacks)
        if plan.shapes and not has_weights and (stacked or state[states.MASTER] is not None):
            raise ValueError(
                "16-bit weights lose small steps unless the update can see them: "
                "call update(grads, state, params)."
            )
        if not (plan.shapes and has_weights):
            del types[states.MASTER,]
        self._trees = {slot: Flat(_at(state, slot)) for slot in types}
        self.slots: packing.Slots = {slot: tree.arrays for slot, tree in self._trees.items()}

        # With neither a weight nor a gradient, nothing is known of a leaf.
        self.unknown: set[Path] = set()
        for slot, expected in types.items():
            self._check(
                slot, expected, lambda path: not has_weights and plan.weights.is_none_at(path)
            )

    def _check(
        self, slot: Path, types: Mapping[Path, Any], is_unknown: Callable[[Path], bool]
    ) -> None:
        found = {path: (array.shape, array.dtype) for path, array in self.slots[slot].items()}
        for stack in self.stacks:
            if slot in stack.arrays:
                array = stack.arrays[slot]
                found |= dict.fromkeys(stack.members, (array.shape[1:], array.dtype))
        for path in {**types, **found}:
            if path not in types and is_unknown(path):
                self.unknown.add(path)
            elif _worded(found.get(path)) != _worded(types.get(path)):
                raise ValueError(
                    f"The state's {label(slot)} should hold {_worded(types.get(path))} at "
                    f"{quoted(path)}, but holds {_worded(found.get(path))}. It was made for other "
                    "weights or options."
                )

    @property
    def masters(self) -> dict[Path, jax.Array]:
        return self.slots.get((states.MASTER,), {})

    def open(self, stack: packing.Stack, whole: bool) -> None:
        """Put a stack's arrays among the slots: `whole`, or as those of its members."""
        for slot, array in stack.arrays.items():
            if whole:
                self.slots[slot][stack.path] = array
            else:
                self.slots[slot] |= zip(stack.members, jnp.unstack(array), strict=True)

    def state(self, clock: clocks.Clock) -> states.State:
        state = {**self._state, **self.stages, states.CLOCK: clock}
        for (*stage, name), tree in self._trees.items():
            arrays = self.slots[*stage, name]
            _at(state, tuple(stage))[name] = tree.replace({p: arrays[p] for p in tree.arrays})
        if self.stacks:
            stacked = {
                (stack.path + slot)[1:]: self._closed(stack, slot)
                for stack in self.stacks
                for slot in stack.arrays
            }
            state[packing.STACKS] = Flat(state[packing.STACKS]).replace(stacked)
        return state

    def _closed(self, stack: packing.Stack, slot: Path) -> jax.Array:
        arrays = self.slots[slot]
        if stack.path in arrays:
            return arrays[stack.path]
        return jnp.stack([arrays[member] for member in stack.members])


def _at(tree: Any, path: Path) -> Any:
    return _at(tree[path[0]], path[1:]) if path else tree


def _worded(array: Any) -> str:
    if array is None:
        return "nothing"
    shape, dtype = array
    # Floats of any width will do: without the weights, a gradient's dtype stands for theirs.
    return f"shape {shape}" if dtype.kind != "u" else f"{dtype} of shape {shape}"
