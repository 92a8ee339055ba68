"""Stages that bound or rescale the gradient."""

from typing import Any

import jax
from jax import lax

from jaxopt_rules.core.factory import prints_as_call
from jaxopt_rules.core.leaf import groups
from jaxopt_rules.core.numerics import product
from jaxopt_rules.core.rule import rule, stage
from jaxopt_rules.core.stage import Phase, Trait
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.core.turn import Turn
from jaxopt_rules.hyper.argument import Bounded
from jaxopt_rules.hyper.ranges import THRESHOLD


@prints_as_call
def clip(max_delta: Any, *, where: Any = None) -> Transform:
    """Clamp each entry of the gradient to `[-max_delta, max_delta]`."""
    limit = Bounded(max_delta, THRESHOLD)
    return rule("clip", _clamp, elementwise=True, phase="gradient", where=where, max_delta=limit)


def _clamp(grad: jax.Array, param: Any, memory: Any, h: Any) -> jax.Array:
    return grad.clip(-h.max_delta, h.max_delta)


@prints_as_call
def clip_by_leaf_norm(max_norm: Any, *, where: Any = None) -> Transform:
    """Shrink each leaf whose Euclidean norm exceeds `max_norm` to that norm."""
    limit = Bounded(max_norm, THRESHOLD)
    return rule(
        "clip_by_leaf_norm",
        _shrink_leaf,
        elementwise=True,
        phase="gradient",
        where=where,
        max_norm=limit,
    )


def _shrink_leaf(grad: jax.Array, param: Any, memory: Any, h: Any) -> jax.Array:
    return h.clip_norm(grad, h.max_norm)


@prints_as_call
def clip_by_global_norm(max_norm: Any, *, where: Any = None) -> Transform:
    """Shrink the selected leaves alike, so that their joint norm is at most `max_norm`.

    Pascanu, Mikolov and Bengio 2013, arXiv 1211.5063.

    Examples:
        >>> tx = jr.clip_by_global_norm(2.5)
        >>> grads = [jnp.array(3.0), jnp.array(4.0)]
        >>> [grad.item() for grad in tx.update(grads, tx.init(grads))[0]]
        [1.5, 2.0]
    """
    hypers = {"max_norm": Bounded(max_norm, THRESHOLD)}
    return stage(
        "clip_by_global_norm",
        Phase.GRADIENT,
        hypers,
        run=_shrink_all,
        traits=Trait.MEASURES_NORM,
        where=where,
    )


def _shrink_all(turn: Turn) -> None:
    flow = turn.flow
    for leaf in turn.leaves:
        if leaf.pending.clip is not None:
            leaf.settle()
    norm = flow.norm(turn.leaves)
    shrink = norm.clip(turn.arguments["max_norm"])
    for leaf in turn.leaves:
        leaf.pending = leaf.pending._replace(clip=shrink)
    # Ahead of mean_across each device has its own norm, and the state must not differ among them.
    shown = lax.pmean(norm.value, flow.unreduced) if flow.unreduced else norm.value
    flow.readings["grad_norm"] = shown


@prints_as_call
def scale(factor: Any, *, where: Any = None) -> Transform:
    """Multiply the gradient by `factor`. It cannot be negative: every rule already descends."""
    return stage("scale", Phase.GRADIENT, {"factor": factor}, run=_scale, where=where)


def _scale(turn: Turn) -> None:
    for group in groups(turn.leaves, lambda leaf: id(leaf.pending.factor)):
        factor = product(turn.arguments["factor"], group[0].pending.factor)
        for leaf in group:
            leaf.pending = leaf.pending._replace(factor=factor)
