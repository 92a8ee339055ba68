"""Runs a chain for one step."""

import operator
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_rules.core import minibatch, remainder, sharding
from jaxopt_rules.core.flow import Flow, Leaf
from jaxopt_rules.core.kernel import NO_WEIGHTS
from jaxopt_rules.core.numerics import both, choose, wide
from jaxopt_rules.core.plan import Plan, Unit
from jaxopt_rules.core.stage import Node, Trait, stages
from jaxopt_rules.core.state import Memory, State
from jaxopt_rules.core.trees import Flat, align, quoted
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
    inputs = (
        jax.tree.map(jnp.asarray, inputs, is_leaf=_is_array) if keywords is not None else inputs
    )
    like_updates = inputs.grads if inputs.params is None else inputs.params
    run = partial(_step, keywords=keywords or {})
    return sharding.on_auto_axes(run, (like_updates, inputs.state), inputs)


compiled_step = jax.jit(step, inline=True)


def _is_array(node: Any) -> bool:
    return isinstance(node, jax.Array)


def _step(inputs: Inputs, keywords: Mapping[str, Any]) -> tuple[Any, State]:
    has_weights = inputs.params is not None
    # With no weights to say otherwise, an integer gradient is a float written carelessly.
    grads = Flat(inputs.grads if has_weights else jax.tree.map(_floating, inputs.grads))
    weights = Flat(inputs.params) if has_weights else grads
    gradients = align(weights, grads, "a gradient")
    plan = Plan(inputs.node, weights)
    memory = Memory(inputs.state, plan, has_weights)

    def leaf_of(unit: Unit) -> Leaf:
        weight = _exact_weight(unit, plan, memory) if has_weights else NO_WEIGHTS
        return Leaf(unit, _checked(gradients[unit.path], unit), weight)

    leaves = {unit: leaf_of(unit) for unit in plan.units}
    flow = Flow(
        plan, memory, leaves, inputs.samples, inputs.epoch_end, keywords, _mean_axes(inputs.node)
    )
    _skip_on_bad_values(flow, inputs)
    for placement in plan.placements:
        Turn(flow, placement).run()

    if plan.has_rule:
        updates = {unit.path: _update(leaf, flow) for unit, leaf in leaves.items()}
        tree = weights.replace(
            {
                path: _no_change(weight) if updates.get(path) is None else updates[path]
                for path, weight in weights.arrays.items()
            }
        )
    else:
        tree = grads.replace(
            {
                unit.path: _gated(leaf, flow).astype(_floating(gradients[unit.path]).dtype)
                for unit, leaf in leaves.items()
                if leaf.value is not None
            }
        )
    return tree, memory.state(_next_clock(flow))


def _floating(gradient: jax.Array) -> jax.Array:
    return gradient.astype(float) if gradient.dtype.kind in "iu" else gradient


def _checked(gradient: Any, unit: Unit) -> Any:
    if gradient is None or gradient.dtype == jax.dtypes.float0:
        return None
    if jnp.issubdtype(gradient.dtype, jnp.complexfloating):
        raise TypeError(f"The gradient at {quoted(unit.path)} is complex, but its weight is real.")
    return gradient


def _exact_weight(unit: Unit, plan: Plan, memory: Memory) -> jax.Array:
    weight = plan.weights.leaves[unit.path]
    if unit.path in memory.remainders:
        return remainder.exact_weight(weight, memory.remainders[unit.path])
    return weight.astype(wide(unit.dtype)) if remainder.is_narrow(unit.dtype) else weight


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


def _gated(leaf: Leaf, flow: Flow) -> jax.Array:
    return choose(both(flow.is_open, leaf.is_open), leaf.settle(), -0.0)


def _update(leaf: Leaf, flow: Flow) -> jax.Array | None:
    path, remainders = leaf.unit.path, flow.memory.remainders
    if leaf.value is None:
        return None
    if path not in remainders:
        return _gated(leaf, flow)
    is_open = both(flow.is_open, leaf.is_open)
    update, remainders[path] = remainder.round_update(
        flow.plan.weights.leaves[path], remainders[path], leaf.settle(), is_open
    )
    return update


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
