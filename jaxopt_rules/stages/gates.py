"""Stages that decide whether a call takes a step.

While a gate is closed, later stages keep their state, the update is zero, and the clock's steps
and samples stand still.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_rules.core.factory import prints_as_call
from jaxopt_rules.core.leaf import groups
from jaxopt_rules.core.numerics import either
from jaxopt_rules.core.rule import stage
from jaxopt_rules.core.stage import Kernel, Phase, Slot, Trait
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.core.turn import Turn
from jaxopt_rules.hyper import counter
from jaxopt_rules.hyper.argument import Bounded
from jaxopt_rules.hyper.ranges import COUNT

_GATE = Trait.GATE | Trait.NEEDS_RULE


@prints_as_call
def skip_nonfinite() -> Transform:
    """Skip, and count, every call whose gradient holds a NaN or an infinity. It never gives up.

    Before `accumulate` it drops one micro-batch; after it, the window.

    Examples:
        >>> tx = jr.chain(jr.skip_nonfinite(), jr.sgd(0.1))
        >>> _, state = tx.update(jnp.nan, tx.init(1.0))
        >>> int(jr.read(tx, state).skipped)
        1
    """
    return stage(
        "skip_nonfinite", Phase.GRADIENT, {}, run=_guard, traits=_GATE | Trait.MEASURES_NORM
    )


def _guard(turn: Turn) -> None:
    norm = turn.flow.norm(turn.leaves)
    turn.flow.skip_unless(jnp.isfinite(norm.root))
    turn.flow.readings.setdefault("grad_norm", norm.value)


@prints_as_call
def accumulate(steps: Any = None, *, samples: Any = None) -> Transform:
    """Gather micro-batches, and step once there are `steps` of them or `samples` samples in all.

    Later stages get the mean weighted by each call's `samples`, and the total as the minibatch
    size. `epoch_end=True` steps on whatever has gathered.

    Examples:
        >>> tx = jr.chain(jr.accumulate(2), jr.sgd(1.0))
        >>> _, state = tx.update(1.0, tx.init(0.0), samples=3)
        >>> tx.update(5.0, state, samples=1)[0].item()
        -2.0
    """
    if (steps is None) == (samples is None):
        raise TypeError(f"accumulate takes either steps or samples, not {steps=} and {samples=}.")
    unit, size = ("steps", steps) if samples is None else ("samples", samples)
    return stage(
        "accumulate",
        Phase.GRADIENT,
        {unit: Bounded(size, COUNT)},
        kernel=Kernel(_gathered, (_gather,), (("gradient", Slot()),)),
        tallies=(("batches", 0), ("samples", (0, 0))),
        run=_accumulate,
        traits=_GATE | Trait.ALL_ROWS | (Trait.NONE if samples is None else Trait.NEEDS_SAMPLES),
    )


def _gather(grad: jax.Array, param: Any, memory: Any, h: Any) -> dict[str, jax.Array]:
    # The store would saturate an infinity, and so hide it from a later guard.
    grad = jnp.where(jnp.isinf(grad), jnp.nan, grad)
    # A spent window is overwritten, not cleared: clearing would cost a pass of its own.
    return {"gradient": jnp.where(h.first, grad, h.kept * memory["gradient"] + h.share * grad)}


def _gathered(grad: jax.Array, param: Any, memory: Any, h: Any) -> jax.Array:
    return memory["gradient"]


def _accumulate(turn: Turn) -> None:
    flow, before = turn.flow, turn.tallies
    if flow.memory.unknown:
        raise ValueError("To accumulate None gradients, call update(grads, state, params).")
    added = jnp.asarray(counter.of(1)) if flow.samples is None else flow.samples
    now = {"batches": before["batches"] + 1, "samples": counter.add(before["samples"], added)}
    old, new, total = (
        counter.to_float(words, flow.dtype) for words in (before["samples"], added, now["samples"])
    )
    shares = {"kept": old / jnp.maximum(total, 1), "share": new / jnp.maximum(total, 1)}

    absent = [leaf for leaf in turn.all_leaves if leaf.value is None]
    for leaf in absent:
        leaf.value = jnp.zeros_like(leaf.weight)
    for group in groups(turn.leaves, lambda leaf: bool(leaf.unit.options.summed)):
        weights = {"kept": 1.0, "share": 1.0} if group[0].unit.options.summed else shares
        turn.advance(group, {"first": before["batches"] == 0, **weights})
    for leaf in absent:
        # A weight that had no gradient in the whole window stays untouched.
        leaf.is_open = flow.norm([leaf]).root != 0

    ((unit, size),) = turn.arguments.items()
    full = either((total if unit == "samples" else now["batches"]) >= size, flow.epoch_end)
    turn.keep({name: jnp.where(full, 0, tally) for name, tally in now.items()}, flow.is_open)
    flow.wait_unless(full)
    if flow.samples is not None:
        flow.samples = now["samples"]
