"""Putting stages together."""

from typing import Any

import numpy as np

from jaxopt_rules.core.compact import WIDTHS
from jaxopt_rules.core.factory import prints_as_call
from jaxopt_rules.core.foreign import foreign_stage
from jaxopt_rules.core.order import check_order
from jaxopt_rules.core.selection import selector
from jaxopt_rules.core.sharding import axis_names
from jaxopt_rules.core.stage import Chain, Node, Options, Phase
from jaxopt_rules.core.transform import Transform, is_ours, node_of
from jaxopt_rules.hyper.ranges import COUNT, switch, whole_number


@prints_as_call
def chain(
    *stages: Any,
    where: Any = None,
    samples: Any = None,
    state_dtype: Any = None,
    pack: bool = False,
    lazy: Any = None,
    sharded_over: Any = None,
) -> Transform:
    """Run `stages` in order: gradient stages, then rules, then step stages.

    Several rules split the leaves, first match first. A nested chain that holds a rule counts as
    one rule, and its stages and options touch only the leaves that it wins. A chain with no rule
    returns the transformed gradient.

    Args:
        stages: Our stages and chains, and optax transformations.
        where: The leaves to touch: a glob, a list of globs, a predicate `(path, leaf) -> bool` or
            a tree of bools.
        samples: A fixed minibatch size, used when `update` is given none.
        state_dtype: `"bfloat16"` or `"int8"`, to keep moments in that many bits.
        pack: Stack small leaves that are alike, which changes the state's layout and no result.
        lazy: Like `where`: the leaves of which `Rows` gradients touch only the present rows.
        sharded_over: The `pmap` axis that splits the weights.

    Examples:
        >>> jr.chain(jr.clip(1.0), jr.adam(1e-3, where="head/*"), jr.sgd(0.1))
        chain(clip(1.0), adam(0.001, where='head/*'), sgd(0.1))
    """
    options = Options(
        samples=None if samples is None else whole_number("samples", samples, COUNT),
        state_dtype=_state_dtype(state_dtype),
        pack=switch("pack", pack) or None,
        lazy=selector(lazy),
        sharded_over=None if sharded_over is None else axis_names("sharded_over", sharded_over),
    )
    return compose(*stages, where=where, options=options)


def compose(*stages: Any, where: Any = None, options: Options | None = None) -> Transform:
    """`chain` with any options, including those that only presets set."""
    node = Chain(tuple(map(_member, stages)), selector(where), options or Options())
    check_order(node)
    return Transform.of(node, "chain(...)")


def _state_dtype(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in (*WIDTHS, "float32"):
        raise ValueError(f"state_dtype must be 'bfloat16', 'int8' or 'float32', not {dtype!r}.")
    return name


def _member(stage: Any) -> Node:
    return node_of(stage) if is_ours(stage) else foreign_stage("optax", None, stage)


@prints_as_call
def from_optax(optimizer: Any, *, where: Any = None) -> Transform:
    """Make an optax optimizer a rule, so that gates, `freeze` and 16-bit weights apply to it.

    It sees float32 or wider gradients and weights, with `None` for the leaves it does not win.

    Examples:
        >>> import optax
        >>> tx = jr.chain(jr.skip_nonfinite(), jr.from_optax(optax.yogi(1e-3)))
    """
    return Transform.of(foreign_stage("from_optax", Phase.RULE, optimizer, where), "")
