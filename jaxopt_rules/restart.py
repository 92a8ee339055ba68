"""Making a chain forget its past gradients."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_rules.core import sharding
from jaxopt_rules.core import state as states
from jaxopt_rules.core.packing import STACKS
from jaxopt_rules.core.plan import Placement, placements
from jaxopt_rules.core.stage import COUNT
from jaxopt_rules.core.transform import Transform, node_of
from jaxopt_rules.core.trees import Flat, Path
from jaxopt_rules.hyper import clock as clocks


def reset(tx: Transform, state: Any, params: Any = None) -> states.State:
    """The state with every buffer and bias correction as new, and an empty accumulation window.

    The clock, the position of the noise, averaged weights and the masters of 16-bit weights are
    kept. `params` is needed only for an optax stage whose `init` reads the weights' values.

    Examples:
        >>> tx = jr.sgd(1.0, momentum=0.9)
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> tx.update(0.0, jr.reset(tx, state))[0].item()
        -0.0
    """
    placed = placements(node_of(tx))
    states.check_stages(state, placed)
    dtype = clocks.precision(states.clock_of(state))
    first = {(p.name, name): value for p in placed for name, value in _first(p, dtype).items()}

    def refilled(path: Path, array: jax.Array) -> jax.Array:
        slot = path[3:5] if path[0] == STACKS else path[:2]
        return sharding.full_like(array, first[slot], array.dtype) if slot in first else array

    flat = Flat(state)
    fresh = flat.replace({path: refilled(path, array) for path, array in flat.arrays.items()})
    for placement in placed:
        name = placement.name
        if placement.stage.foreign and params is not None:
            fresh[name] = tx.init(params)[name]
        elif placement.stage.foreign:
            fresh[name] = _fresh_optax_state(placement, state[name])
    return fresh


def _first(placement: Placement, dtype: Any) -> dict[str, Any]:
    tallies = {name: jnp.asarray(first) for name, first in states.tallies_of(placement).items()}
    if placement.stage.seed is not None:
        # Counting from zero again would repeat the draws.
        del tallies[COUNT]
    slots = states.first_values(placement, dtype)
    return tallies | {name: fill for name, fill in slots.items() if not isinstance(fill, str)}


def _fresh_optax_state(placement: Placement, state: Any) -> Any:
    """Runs the optimizer's `init` on a part of its own state that is shaped like the weights."""
    if not jax.tree.leaves(state):
        return state
    optimizer, parts = placement.stage.foreign, []

    def is_whole_part(node: Any) -> bool:
        parts.append(node)
        return True

    optax.tree_map_params(optimizer, lambda part: part, state, is_leaf=is_whole_part)
    stand_in = parts[0] if parts else {}
    trace = jax.make_jaxpr(optimizer.init)(stand_in).jaxpr
    used = [*trace.outvars, *(variable for step in trace.eqns for variable in step.invars)]
    reads_weights = {*map(id, used)} & {*map(id, trace.invars)}
    if reads_weights or jax.eval_shape(optimizer.init, stand_in) != jax.eval_shape(lambda: state):
        raise ValueError(
            f"{placement.name} starts from the weights, so call reset(tx, state, params)."
        )
    return optimizer.init(stand_in)
