"""Stages that pull weights towards zero."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_rules.core.chain import chain
from jaxopt_rules.core.factory import prints_as_call
from jaxopt_rules.core.rule import rule, stage
from jaxopt_rules.core.selection import optax_mask
from jaxopt_rules.core.stage import Kernel, Maths, Phase, Trait
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.hyper.argument import checked, is_zero


@prints_as_call
def l2(strength: Any, *, where: Any = None) -> Transform:
    """Add `strength * weight` to the gradient: the penalty `strength / 2 * sum(weight**2)`."""
    return rule(
        "l2", _add_weight, elementwise=True, phase="gradient", where=where, strength=strength
    )


def _add_weight(grad: jax.Array, param: jax.Array, memory: Any, h: Any) -> jax.Array:
    return grad + h.strength * param


@prints_as_call
def weight_decay(strength: Any, *, learning_rate: Any = None, where: Any = None) -> Transform:
    """Take `rate * strength * weight` off the step, with the weight from before the step.

    The rate is that of the leaf's rule unless `learning_rate` is given.
    Loshchilov and Hutter 2019, arXiv 1711.05101.
    """
    return _penalty("weight_decay", _decay, strength, learning_rate, where)


def with_weight_decay(
    core: Transform, strength: Any, mask: Any, where: Any, **rate: Any
) -> Transform:
    """A branch of `core` and the decay, if any, that its `weight_decay=` asks for."""
    decay = weight_decay(checked("weight_decay", strength), where=optax_mask(mask), **rate)
    return chain(core, *([] if is_zero(strength) else [decay]), where=where)


def with_l2(core: Transform, strength: Any, mask: Any, where: Any) -> Transform:
    """The same for the rules in which optax's `weight_decay=` is a penalty on the gradient."""
    penalty = l2(checked("weight_decay", strength), where=optax_mask(mask))
    return chain(*([] if is_zero(strength) else [penalty]), core, where=where)


def _decay(step: jax.Array, param: jax.Array, memory: Any, h: Any) -> jax.Array:
    return step - h.pull * param


@prints_as_call
def l1(strength: Any, *, learning_rate: Any = None, where: Any = None) -> Transform:
    """Move each new weight `rate * strength` towards zero, and stop at exactly zero.

    This is the proximal step for the penalty `strength * sum(abs(weight))`. The rate is that of
    the leaf's rule unless `learning_rate` is given.

    Examples:
        >>> tx = jr.chain(jr.sgd(0.1), jr.l1(1.0))
        >>> weight = jnp.array(0.03)
        >>> update, _ = tx.update(0.0, tx.init(weight), weight)
        >>> jr.apply_updates(weight, update).item()
        0.0
    """
    return _penalty("l1", _soft_threshold, strength, learning_rate, where)


def _soft_threshold(step: jax.Array, param: jax.Array, memory: Any, h: Any) -> jax.Array:
    moved = param + step
    return jnp.where(jnp.abs(moved) <= h.pull, -param, step - jnp.sign(moved) * h.pull)


def _pull(h: Any) -> dict[str, jax.Array]:
    return {"pull": h.learning_rate * h.strength}


def _penalty(name: str, step: Maths, strength: Any, learning_rate: Any, where: Any) -> Transform:
    own_rate = {} if learning_rate is None else {"learning_rate": learning_rate}
    return stage(
        name,
        Phase.STEP,
        {"strength": strength, **own_rate},
        kernel=Kernel(step),
        prepare=_pull,
        traits=Trait.NONE if own_rate else Trait.NEEDS_RATE,
        where=where,
    )
