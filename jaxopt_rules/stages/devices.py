"""Averaging gradients over devices."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxopt_rules.core.factory import prints_as_call
from jaxopt_rules.core.kernel import Pending
from jaxopt_rules.core.leaf import Leaf, groups
from jaxopt_rules.core.rule import stage
from jaxopt_rules.core.sharding import Axes, axis_names, varying_axes
from jaxopt_rules.core.stage import Kernel, Phase, Trait
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.core.trees import quoted
from jaxopt_rules.core.turn import Turn
from jaxopt_rules.hyper import counter


@prints_as_call
def mean_across(axis_name: Any) -> Transform:
    """Average the gradient over a `pmap` or `shard_map` axis, weighted by each device's `samples`.

    Later stages see `psum(n * grad) / psum(n)`, and `psum(n)` as the minibatch size. A device with
    no samples is left out, whatever its gradient holds.
    """
    kernel = Kernel(flags=(("axes", axis_names("axis_name", axis_name)),))
    return stage(
        "mean_across",
        Phase.GRADIENT,
        {},
        kernel=kernel,
        run=_mean,
        traits=Trait.ACROSS_DEVICES | Trait.ALL_ROWS,
    )


def _mean(turn: Turn) -> None:
    flow, axes = turn.flow, turn.stage.flag("axes")
    _check_unreduced(turn.leaves, axes)
    local = None if flow.samples is None else counter.to_float(flow.samples, flow.dtype)
    if flow.samples is not None:
        flow.samples = counter.sum_across(flow.samples, axes)
    for group in groups(turn.leaves, lambda leaf: bool(leaf.unit.options.summed)):
        values, factor = [leaf.settle() for leaf in group], None
        summed = group[0].unit.options.summed
        if local is not None:
            share = jnp.ones_like(local) if summed else local / flow.batch_size()
            values = [jnp.where(local > 0, share.astype(v.dtype) * v, 0) for v in values]
        elif not summed:
            factor = jnp.asarray(1 / lax.axis_size(axes), flow.dtype)
        for leaf, total in zip(group, lax.psum(values, axes), strict=True):
            leaf.value, leaf.pending = total, Pending(factor)
    if flow.epoch_end is not None:
        flow.epoch_end = lax.psum(flow.epoch_end.astype(jnp.int32), axes) > 0
    flow.unreduced = tuple(axis for axis in flow.unreduced if axis not in axes)


def _check_unreduced(leaves: list[Leaf], axes: Axes) -> None:
    # Only shard_map tracks which values differ among devices.
    tracked = [axis for axis in axes if varying_axes(lax.axis_index(axis))]
    for leaf, axis in ((leaf, axis) for leaf in leaves for axis in tracked):
        if axis not in varying_axes(leaf.value):
            raise ValueError(
                f"The gradient at {quoted(leaf.unit.path)} is already reduced over {axis!r}: under "
                "shard_map, the gradient of a replicated weight arrives summed. Differentiate "
                f"with respect to jax.lax.pcast(params, {axis!r}, to='varying'), or drop "
                "mean_across."
            )
