"""The weights to test and to ship, where they are not the weights that train."""

from typing import Any

import jax.numpy as jnp

from jaxopt_rules.core import state as states
from jaxopt_rules.core.context import Scalars
from jaxopt_rules.core.leaf import Leaf
from jaxopt_rules.core.memory import Memory
from jaxopt_rules.core.plan import Plan
from jaxopt_rules.core.transform import Transform, node_of
from jaxopt_rules.core.trees import Flat, as_arrays


def eval_params(tx: Transform, state: Any, params: Any) -> Any:
    """`params` with the averages of `average_params` or `schedule_free_adamw` in their places.

    A leaf that has no average comes back as it is, and one that has two gets the later.
    """
    weights = Flat(as_arrays(params))
    plan = Plan(node_of(tx), weights)
    memory, averages = Memory(state, plan, has_weights=True), {}
    for stack in memory.stacks:
        memory.open(stack, whole=False)
    for placement in plan.placements:
        evaluate, name = placement.stage.evaluate, placement.name
        if evaluate is None:
            continue
        h = Scalars({tally: state[name][tally] for tally in states.tallies_of(placement)})
        slots = {slot: memory.slots[name, slot] for slot in states.layout_of(placement).plain}
        for unit in placement.units:
            leaf = Leaf(unit, None, weights.leaves[unit.path])
            leaf.see_weight(memory)
            own = {slot: arrays[unit.path] for slot, arrays in slots.items() if unit.path in arrays}
            # A copy, so that donating the state to the next step does not take it away.
            averages[unit.path] = jnp.array(evaluate(leaf.weight, own, h), unit.dtype)
    return weights.replace(averages)
