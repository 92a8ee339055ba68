"""Adam and its relatives."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_rules.core.factory import prints_as_call
from jaxopt_rules.core.numerics import safe_divide, safe_sqrt
from jaxopt_rules.core.rule import rule
from jaxopt_rules.core.stage import Maths, Slot
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.hyper.argument import decay, is_zero
from jaxopt_rules.hyper.decay import Decay
from jaxopt_rules.hyper.ranges import switch
from jaxopt_rules.stages.regularisation import with_weight_decay


@prints_as_call
def adam(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    eps_root: Any = 0.0,
    *,
    nesterov: bool = False,
    where: Any = None,
) -> Transform:
    """Adam: a running mean of the gradient over the root of its running mean square.

        m <- b1 * m + (1 - b1) * g            w1 <- b1 * w1 + (1 - b1)
        v <- b2 * v + (1 - b2) * g**2         w2 <- b2 * w2 + (1 - b2)
        step = -rate * (m / w1) / (sqrt(v / w2 + eps_root) + eps)

    The weights `w1` and `w2` remove the bias under any schedule of decays. `nesterov` gives NAdam
    (Dozat 2016). Kingma and Ba 2015, arXiv 1412.6980.

    Examples:
        >>> tx = jr.adam(0.1)
        >>> round(tx.update(5.0, tx.init(0.0))[0].item(), 6)
        -0.1
    """
    flags = {"nesterov": switch("nesterov", nesterov)}
    hypers = {"learning_rate": learning_rate, "b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    return adam_like("adam", _step, flags=flags, where=where, **hypers)


def adam_like(
    name: str,
    step: Maths,
    *more_remember: Maths,
    b1: Any,
    b2: Any,
    eps_root: Any,
    slots: Mapping[str, Slot] | None = None,
    flags: Mapping[str, Any] | None = None,
    **rest: Any,
) -> Transform:
    """A rule that keeps Adam's two moments, and whatever else it is given."""
    return rule(
        name,
        step,
        [_remember, *more_remember],
        slots={"mean": Slot("moment"), "square": Slot("square"), **(slots or {})},
        prepare=_prepare,
        tallies={"mean_weight": 0.0, "square_weight": 0.0},
        flags={"has_eps_root": not is_zero(eps_root), **(flags or {})},
        elementwise=True,
        b1=decay(b1),
        b2=decay(b2),
        eps_root=eps_root,
        **rest,
    )


def _prepare(h: Any) -> dict[str, jax.Array]:
    """Moves the bias correction into scalars, which leaves one division for each entry."""
    mean_weight, square_weight = h.b1.blend(h.mean_weight, 1), h.b2.blend(h.square_weight, 1)
    root = safe_sqrt(square_weight)
    return {
        "mean_weight": mean_weight,
        "square_weight": square_weight,
        "correction": root / mean_weight,
        "size": -h.learning_rate * root / mean_weight,
        "look_ahead": look_ahead(mean_weight, h.b1),
        "eps": h.eps * root,
        "eps_root": h.eps_root * square_weight,
    }


def look_ahead(mean_weight: jax.Array, b1: Decay) -> jax.Array:
    """Nesterov's mean is one step ahead, and so takes the next step's bias correction."""
    return mean_weight / b1.blend(mean_weight, 1)


def _remember(grad: jax.Array, param: Any, memory: Any, h: Any) -> dict[str, jax.Array]:
    return {
        "mean": h.b1.blend(memory["mean"], grad),
        "square": h.b2.blend_square(memory["square"], grad),
    }


def normalised_step(mean: jax.Array, square: jax.Array, h: Any) -> jax.Array:
    square = square + h.eps_root if h.has_eps_root else square
    return h.size * safe_divide(mean, safe_sqrt(square) + h.eps)


def _step(grad: jax.Array, param: Any, memory: Any, h: Any) -> jax.Array:
    mean = h.b1.blend(h.look_ahead * memory["mean"], grad) if h.nesterov else memory["mean"]
    return normalised_step(mean, memory["square"], h)


@prints_as_call
def adamw(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    eps_root: Any = 0.0,
    *,
    weight_decay: Any = 1e-4,
    mask: Any = None,
    nesterov: bool = False,
    where: Any = None,
) -> Transform:
    """`adam`, then `weight_decay` on the leaves in `mask`.

    `mask` is anything that `where=` takes, or optax's function of the weights.
    Loshchilov and Hutter 2019, arXiv 1711.05101.

    Examples:
        >>> tx = jr.adamw(1e-3, weight_decay=0.1, mask=jr.matrices)
    """
    core = adam(learning_rate, b1, b2, eps, eps_root, nesterov=nesterov)
    return with_weight_decay(core, weight_decay, mask, where)


@prints_as_call
def adamax(
    learning_rate: Any, b1: Any = 0.9, b2: Any = 0.999, eps: Any = 1e-8, *, where: Any = None
) -> Transform:
    """Adam with a fading peak in place of the root mean square.

        m <- b1 * m + (1 - b1) * g            w1 <- b1 * w1 + (1 - b1)
        v <- max(b2 * v, abs(g) + eps)
        step = -rate * (m / w1) / v

    Kingma and Ba 2015, arXiv 1412.6980, section 7.

    Examples:
        >>> tx = jr.adamax(0.1)
        >>> round(tx.update(5.0, tx.init(0.0))[0].item(), 6)
        -0.1
    """
    return rule(
        "adamax",
        _step_adamax,
        _remember_adamax,
        slots={"mean": Slot("moment"), "peak": Slot("square")},
        prepare=_prepare_adamax,
        tallies={"mean_weight": 0.0},
        elementwise=True,
        where=where,
        learning_rate=learning_rate,
        b1=decay(b1),
        b2=decay(b2),
        eps=eps,
    )


def _prepare_adamax(h: Any) -> dict[str, jax.Array]:
    mean_weight = h.b1.blend(h.mean_weight, 1)
    return {"mean_weight": mean_weight, "size": -h.learning_rate / mean_weight}


def _remember_adamax(grad: jax.Array, param: Any, memory: Any, h: Any) -> dict[str, jax.Array]:
    return {
        "mean": h.b1.blend(memory["mean"], grad),
        "peak": jnp.maximum(h.b2.fade(memory["peak"]), jnp.abs(grad) + h.eps),
    }


def _step_adamax(grad: jax.Array, param: Any, memory: Any, h: Any) -> jax.Array:
    return h.size * safe_divide(memory["mean"], memory["peak"])
