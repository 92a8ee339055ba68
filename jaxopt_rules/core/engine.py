"""Runs a chain for one step."""

import operator
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_rules.core import minibatch, sharding
from jaxopt_rules.core.flow import Flow
from jaxopt_rules.core.kernel import NO_WEIGHTS
from jaxopt_rules.core.leaf import leaf_of, with_stacks
from jaxopt_rules.core.memory import Memory
from jaxopt_rules.core.numerics import both, wide
from jaxopt_rules.core.plan import Plan
from jaxopt_rules.core.rows import Rows
from jaxopt_rules.core.stage import Node, Trait, rules, stages
from jaxopt_rules.core.state import State
from jaxopt_rules.core.trees import Flat, Path, align, as_arrays, owner_of, quoted
from jaxopt_rules.core.turn import Turn
from jaxopt_rules.hyper import clock as clocks


class Inputs(NamedTuple):
    """The arrays of one call. `node` holds readings in place of its arguments."""

    node: Node
    grads: Any
    state: State
    params: Any
    samples: jax.Array | None
    samples_are_a_count: jax.Array | None
    epoch_end: jax.Array | None


def step(inputs: Inputs, keywords: Mapping[str, Any] | None = None) -> tuple[Any, State]:
    """The updates and the next state. `keywords` are for optax stages."""
    inputs, run = as_arrays(inputs), partial(_step, keywords=keywords or {})
    if not sharding.explicit_mesh(inputs):
        return run(inputs)
    grads = Flat(inputs.grads)
    like = Flat(inputs.params) if inputs.params is not None and rules(inputs.node) else grads
    # Rows are not shaped like their table, so they come back replicated.
    sparse = {path: 0.0 for path, leaf in grads.leaves.items() if isinstance(leaf, Rows)}
    return sharding.on_auto_axes(run, (like.replace(sparse), inputs.state), inputs)


compiled_step = jax.jit(step, inline=True)


def _step(inputs: Inputs, keywords: Mapping[str, Any]) -> tuple[Any, State]:
    has_weights, grads = inputs.params is not None, Flat(inputs.grads)
    weights = Flat(inputs.params if has_weights else _stand_in_weights(grads, inputs.state))
    gradients = align(weights, grads, "a gradient")
    plan = Plan(inputs.node, weights)
    memory = Memory(inputs.state, plan, has_weights)
    held = weights.leaves if has_weights else dict.fromkeys(gradients, NO_WEIGHTS)
    leaves = with_stacks([leaf_of(u, gradients[u.path], held[u.path]) for u in plan.units], memory)
    for leaf in leaves:
        leaf.see_weight(memory)

    axes = _mean_axes(inputs.node)
    flow = Flow(plan, memory, leaves, inputs.samples, inputs.epoch_end, keywords, axes)
    _skip_on_bad_values(flow, inputs)
    for placement in plan.placements:
        Turn(flow, placement).run()

    results = _results(flow, gradients)
    if plan.has_rule:
        still = {path: _no_change(w) for path, w in weights.arrays.items() if path not in results}
        tree = weights.replace(results | still)
    else:
        tree = grads.replace(results)
    return tree, memory.state(_next_clock(flow))


def _stand_in_weights(grads: Flat, state: State) -> Any:
    """What the gradients tell of weights that were not given."""

    def stand_in(path: Path, gradient: Any) -> Any:
        if not isinstance(gradient, Rows):
            return gradient.astype(_floating(gradient.dtype))
        for key, array in Flat(state).arrays.items():
            if owner_of(key, {path}) is not None and gradient.fits(array.shape):
                return jax.ShapeDtypeStruct(array.shape, _floating(gradient.dtype))
        raise ValueError(
            f"The Rows at {quoted(path)} do not say how long their table is: "
            "call update(grads, state, params)."
        )

    is_float0 = {path for path, leaf in grads.arrays.items() if leaf.dtype == jax.dtypes.float0}
    return grads.replace({p: stand_in(p, g) for p, g in grads.arrays.items() if p not in is_float0})


def _floating(dtype: Any) -> Any:
    """An integer gradient is a float written carelessly: a true one would be float0."""
    return jnp.result_type(float) if dtype.kind in "iu" else dtype


def _mean_axes(node: Node) -> sharding.Axes:
    means = (stage for stage in stages(node) if Trait.ACROSS_DEVICES in stage.traits)
    return tuple(axis for stage in means for axis in stage.flag("axes"))


def _skip_on_bad_values(flow: Flow, inputs: Inputs) -> None:
    """A value that could not be refused when it was given changes nothing when it runs."""
    readings = (reading for stage in stages(inputs.node) for reading in stage.arguments)
    checks = [reading.valid for reading in readings if reading.valid is not None]
    if inputs.samples is not None and inputs.samples_are_a_count is not None:
        checks.append(
            minibatch.is_usable(inputs.samples, inputs.samples_are_a_count, flow.unreduced)
        )
    if checks:
        flow.skip_unless(reduce(operator.and_, checks))


def _results(flow: Flow, gradients: Mapping[Path, Any]) -> dict[Path, Any]:
    """Updates, or from a chain with no rule gradients in the dtype that they came in."""
    results: dict[Path, Any] = {}
    for leaf in flow.leaves:
        if leaf.value is not None:
            given = gradients[(leaf.members or [leaf.unit.path])[0]]
            dtype = wide(leaf.unit.dtype) if flow.plan.has_rule else _floating(given.dtype)
            results |= leaf.results(flow.is_open, flow.memory, dtype)
    return results


def _no_change(weight: jax.Array) -> jax.Array | None:
    """Adding -0.0 changes no float, not even -0.0."""
    if jnp.issubdtype(weight.dtype, jax.dtypes.prng_key):
        return None
    if weight.dtype == jax.dtypes.float0:
        return jnp.zeros(weight.shape, bool)
    return jnp.full_like(weight, -0.0)


def _next_clock(flow: Flow) -> clocks.Clock:
    may_all_rest = flow.awake and all(awake is not None for awake in flow.awake)
    applied = both(flow.is_open, reduce(operator.or_, flow.awake) if may_all_rest else None)
    return clocks.advance(
        flow.memory.clock,
        stepped=flow.is_open,
        samples=flow.samples,
        epoch_end=flow.epoch_end,
        skipped=flow.skipped,
        readings={**flow.readings, "applied": True if applied is None else applied},
    )
