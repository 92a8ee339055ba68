"""Runs an optax transformation as a stage."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_rules.core.kernel import NO_WEIGHTS
from jaxopt_rules.core.numerics import choose, is_float, product, saturate, wide
from jaxopt_rules.core.selection import selector
from jaxopt_rules.core.stage import Phase, Stage
from jaxopt_rules.core.trees import Flat, Path, owner_of
from jaxopt_rules.core.turn import Turn


def foreign_stage(name: str, phase: Phase | None, transformation: Any, where: Any = None) -> Stage:
    if not isinstance(transformation, optax.GradientTransformation):
        raise TypeError(
            f"Expected a stage, a chain or an optax transformation, not {transformation!r}."
        )
    return Stage((), None, name, phase, run=_run, where=selector(where), foreign=transformation)


def _run(turn: Turn) -> None:
    flow, leaves, tree = turn.flow, turn.all_leaves, turn.flow.plan.weights
    absent = {leaf.unit.path for leaf in leaves if leaf.value is None}
    values = {
        leaf.unit.path: jnp.zeros_like(leaf.weight, wide(leaf.unit.dtype))
        if leaf.value is None
        else leaf.settle()
        for leaf in leaves
    }
    weights = {leaf.unit.path: leaf.weight for leaf in leaves if leaf.weight is not NO_WEIGHTS}
    old = flow.memory.stages[turn.name]
    results, new = optax.with_extra_args_support(turn.stage.foreign).update(
        tree.holding(values),
        old,
        tree.holding(weights) if weights else None,
        **flow.host_keywords(),
    )
    flow.memory.stages[turn.name] = _stored(new, old, flow.is_open, absent, flow.plan.shapes)
    by_path = Flat(results).leaves
    for leaf in turn.leaves:
        leaf.value = by_path[leaf.unit.path]
        if turn.stage.phase is Phase.RULE:
            leaf.value = product(leaf.value, leaf.multiplier)
    if turn.stage.phase is Phase.RULE:
        flow.awake.append(None)


def _stored(new: Any, old: Any, is_open: Any, absent: set[Path], weights: Any) -> Any:
    """`new` as the engine stores any memory: gated, saturated and of unchanging type."""
    before, after = Flat(old), Flat(new).arrays

    def store(path: Path, was: jax.Array) -> jax.Array:
        if absent and owner_of(path, weights) in absent:
            return was
        value = jnp.asarray(after[path], was.dtype)
        return choose(is_open, saturate(value) if is_float(value) else value, was)

    return before.replace(
        {path: store(path, jnp.asarray(was)) for path, was in before.arrays.items()}
    )
