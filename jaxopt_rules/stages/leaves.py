"""Stages that hold some leaves still or change their rate."""

from typing import Any

from jaxopt_rules.core.factory import prints_as_call
from jaxopt_rules.core.leaf import groups
from jaxopt_rules.core.numerics import product
from jaxopt_rules.core.rule import stage
from jaxopt_rules.core.stage import Phase, Trait
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.core.turn import Turn


@prints_as_call
def freeze(where: Any) -> Transform:
    """Leave the selected weights as they are. They keep no state and count in no norm.

    Examples:
        >>> tx = jr.chain(jr.freeze("embed/*"), jr.adamw(1e-3))
    """
    if where is None:
        raise TypeError("where must say which leaves to freeze, but is None.")
    return stage("freeze", Phase.GRADIENT, {}, where=where, traits=Trait.FREEZES | Trait.NEEDS_RULE)


@prints_as_call
def rate_multiplier(factor: Any, *, where: Any = None) -> Transform:
    """Multiply the rate of the selected leaves: in their rule, their weight decay and their L1.

    Examples:
        >>> tx = jr.chain(jr.rate_multiplier(0.1, where="backbone/*"), jr.adamw(1e-3))
    """
    parts: dict[str, Any] = {"run": _multiply_rate, "traits": Trait.NEEDS_RULE}
    return stage("rate_multiplier", Phase.GRADIENT, {"factor": factor}, where=where, **parts)


def _multiply_rate(turn: Turn) -> None:
    for group in groups(turn.all_leaves, lambda leaf: id(leaf.multiplier)):
        multiplier = product(turn.arguments["factor"], group[0].multiplier)
        for leaf in group:
            leaf.multiplier = multiplier
