"""SOAP."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_rules.core.factory import prints_as_call
from jaxopt_rules.core.numerics import safe_divide, safe_sqrt
from jaxopt_rules.core.rule import rule
from jaxopt_rules.core.stage import Slot
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.hyper.argument import Bounded, decay
from jaxopt_rules.hyper.ranges import COUNT, NATURAL, whole_number
from jaxopt_rules.rules.folding import Fold, Shape
from jaxopt_rules.stages.regularisation import with_weight_decay

# Each side's axis in a batch of matrices.
_SIDES = {"left": 1, "right": 2}

_matmul = partial(jnp.matmul, precision="highest")


@dataclass(frozen=True)
class _SideShape:
    fold: Fold
    axis: int
    largest: int

    def __call__(self, shape: Shape) -> Shape | None:
        if len(shape) < 2 or 0 in shape:
            return None
        sides = self.fold.sides(shape)
        length = sides[self.axis]
        return (sides[0], length, length) if length <= self.largest else None


@prints_as_call
def soap(
    learning_rate: Any,
    b1: Any = 0.95,
    b2: Any = 0.95,
    eps: Any = 1e-8,
    *,
    weight_decay: Any = 0.01,
    mask: Any = None,
    precondition_frequency: Any = 10,
    max_side: int = 4096,
    input_axes: Any = None,
    output_axes: Any = None,
    where: Any = None,
) -> Transform:
    """SOAP: AdamW in the eigenbases `Ql` and `Qr` of Shampoo's two preconditioners.

        m <- b1 * m + (1 - b1) * g                v <- b2 * v + (1 - b2) * (Ql.T @ g @ Qr)**2
        step = -rate * Ql @ ((Ql.T @ m @ Qr / w1) / (sqrt(v / w2) + eps)) @ Qr.T
        L <- b2 * L + (1 - b2) * g @ g.T          R <- b2 * R + (1 - b2) * g.T @ g
        every precondition_frequency calls:  Ql <- qr(L @ Ql),  Qr <- qr(R @ Qr)

    The first call only finds the bases. A side longer than `max_side` is not rotated, so vectors
    get Adam. `input_axes` and `output_axes` are `muon`'s. Vyas et al. 2024, arXiv 2409.11321.

    Examples:
        >>> tx = jr.soap(3e-3, precondition_frequency=20, max_side=1024)
    """
    fold, largest = Fold.of(input_axes, output_axes), whole_number("max_side", max_side, NATURAL)
    slots = {"mean": Slot("moment"), "square": Slot("square")}
    for side, axis in _SIDES.items():
        slots[side] = slots[f"{side}_basis"] = Slot(shape=_SideShape(fold, axis, largest))
    core = rule(
        "soap",
        _step,
        [_remember_moments, _remember_bases],
        slots=slots,
        prepare=_prepare,
        tallies={"mean_weight": 0.0, "square_weight": 0.0},
        counted=True,
        flags={"fold": fold},
        costly=True,
        learning_rate=learning_rate,
        b1=decay(b1),
        b2=decay(b2),
        eps=eps,
        precondition_frequency=Bounded(precondition_frequency, COUNT),
    )
    return with_weight_decay(core, weight_decay, mask, where)


def _prepare(h: Any) -> dict[str, Any]:
    started = h.count > 1
    mean_weight = started * h.b1.blend(h.mean_weight, 1)
    square_weight = started * h.b2.blend(h.square_weight, 1)
    is_due = h.count % h.precondition_frequency.astype(h.count.dtype) == 0
    return {
        "started": started,
        "refresh": jnp.where(started, is_due.astype(jnp.int32), 2),
        "mean_weight": mean_weight,
        "square_weight": square_weight,
        "size": safe_divide(-h.learning_rate * safe_sqrt(square_weight), mean_weight),
        "eps": h.eps * safe_sqrt(square_weight),
    }


def _rotated(array: jax.Array, memory: Any, h: Any, back: bool = False) -> jax.Array:
    if "left" not in memory and "right" not in memory:
        return array
    matrices = h.fold.fold(array)
    if "left" in memory:
        matrices = _matmul(memory["left_basis"] if back else memory["left_basis"].mT, matrices)
    if "right" in memory:
        matrices = _matmul(matrices, memory["right_basis"].mT if back else memory["right_basis"])
    return h.fold.unfold(matrices, array.shape)


def _remember_moments(grad: jax.Array, param: Any, memory: Any, h: Any) -> dict[str, jax.Array]:
    grad = h.started * grad
    mean = h.b1.blend(memory["mean"], grad)
    square = h.b2.blend_square(memory["square"], _rotated(grad, memory, h))
    normalised = safe_divide(_rotated(mean, memory, h), safe_sqrt(square) + h.eps)
    # Carried, since the step belongs to the bases from before this call's refresh.
    return {"mean": mean, "square": square, "direction": _rotated(normalised, memory, h, back=True)}


def _remember_bases(grad: jax.Array, param: Any, memory: Any, h: Any) -> dict[str, jax.Array]:
    fresh = {}
    for side in (side for side in _SIDES if side in memory):
        lines = h.fold.fold(lax.stop_gradient(grad))
        lines = lines if side == "left" else lines.mT
        # A mean has the eigenvectors of the sum, and cannot overflow.
        lines = lines / math.sqrt(lines.shape[-1])
        fresh[side] = gram = h.b2.blend(memory[side], _matmul(lines, lines.mT))
        fresh[f"{side}_basis"] = lax.switch(
            h.refresh,
            [lambda gram, basis: basis, _power_step, _eigenvectors],
            *lax.stop_gradient((gram, memory[f"{side}_basis"])),
        )
    return fresh


def _near_one(gram: jax.Array) -> jax.Array:
    return safe_divide(gram, jnp.abs(gram).max(axis=(1, 2), keepdims=True))


def _power_step(gram: jax.Array, basis: jax.Array) -> jax.Array:
    return jnp.linalg.qr(_matmul(_near_one(gram), basis)).Q


def _eigenvectors(gram: jax.Array, basis: jax.Array) -> jax.Array:
    """Largest eigenvalue first, which is the order that the power steps keep."""
    return jnp.linalg.eigh(_near_one(gram)).eigenvectors[..., ::-1]


def _step(grad: jax.Array, param: Any, memory: Any, h: Any) -> jax.Array:
    return h.size * memory["direction"]
