"""Runs an optax transformation as a stage."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_rules.core.kernel import NO_WEIGHTS
from jaxopt_rules.core.numerics import choose, is_float, product, saturate
from jaxopt_rules.core.selection import selector
from jaxopt_rules.core.stage import Phase, Stage, Trait
from jaxopt_rules.core.trees import Flat, Path, owner_of
from jaxopt_rules.core.turn import Turn


def foreign_stage(name: str, phase: Phase | None, transformation: Any, where: Any = None) -> Stage:
    if not isinstance(transformation, optax.GradientTransformation):
        raise TypeError(
            f"Expected a stage, a chain or an optax transformation, not {transformation!r}."
        )
    traits = Trait.ALL_ROWS if phase is Phase.RULE else Trait.NONE
    return Stage(
        (),
        None,
        name,
        phase,
        run=_run,
        traits=traits,
        where=selector(where),
        foreign=transformation,
    )


def _run(turn: Turn) -> None:
    flow, tree = turn.flow, turn.flow.plan.weights
    dense = {leaf.unit.path: leaf.densified(flow.memory) for leaf in turn.all_leaves}
    absent = {path for path, leaf in dense.items() if leaf.value is None}
    values = {
        path: jnp.zeros_like(leaf.weight) if path in absent else leaf.settle()
        for path, leaf in dense.items()
    }
    weights = {path: leaf.weight for path, leaf in dense.items() if leaf.weight is not NO_WEIGHTS}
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
        if leaf.rows is not None:
            leaf.value = leaf.rows.without_padding(leaf.rows.take(leaf.value))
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

    return before.replace({path: store(path, was) for path, was in before.arrays.items()})
