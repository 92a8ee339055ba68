"""What a chain has done, and what it will do to each leaf."""

import math
from collections import Counter
from typing import Any, NamedTuple

import jax

from jaxopt_rules.core import state as states
from jaxopt_rules.core.packing import unpacked
from jaxopt_rules.core.plan import Plan, placements
from jaxopt_rules.core.stage import Node, Trait, rules, stages
from jaxopt_rules.core.table import Table, stage_table
from jaxopt_rules.core.transform import Transform, node_of
from jaxopt_rules.core.trees import Flat, Path, label, owner_of
from jaxopt_rules.core.turn import momentum_of
from jaxopt_rules.hyper import clock as clocks
from jaxopt_rules.hyper import counter


@jax.tree_util.register_pytree_node_class
class Readings(dict[str, Any]):
    """A dict whose entries are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no {name!r} among this chain's readings, {list(self)}.")
        return self[name]

    def tree_flatten(self) -> tuple[Any, Any]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Any, values: Any) -> "Readings":
        return cls(zip(names, values, strict=True))


def read(tx: Transform, state: Any) -> Readings:
    """The clock, and what the last step used.

    `steps`, `samples`, `epochs` and `skipped` are counts, and `applied` says whether the last call
    changed the weights. `learning_rate` and `momentum` are those of the chain's first rule.
    `grad_norm` is the norm before clipping, if the chain measures one.

    Counts are exact int64 outside `jit`. Inside it they are int32, with floating-point `samples`.

    Examples:
        >>> tx = jr.sgd(jr.scaled_rate(0.25, per=16))
        >>> _, state = tx.update(1.0, tx.init(0.0), samples=32)
        >>> now = jr.read(tx, state)
        >>> int(now.steps), int(now.samples), float(now.learning_rate)
        (1, 32, 0.5)
    """
    node, clock = node_of(tx), states.clock_of(state)
    states.check_stages(state, placements(node))
    traced = isinstance(clock["counts"], jax.core.Tracer)
    counts, last = (
        clock[key] if traced else jax.device_get(clock[key]) for key in ("counts", "last")
    )
    readings = Readings()
    for index, name in enumerate(clocks.COUNTS):
        words = counts[..., index, :]
        if traced:
            readings[name] = clocks.as_number(name, words, last.dtype)
        else:
            readings[name] = counter.to_numpy(words)
    for name in _measured(node):
        readings[name] = last[..., clocks.READINGS.index(name)][()]
    readings["applied"] = readings["applied"] != 0
    return readings


def _measured(node: Node) -> list[str]:
    arguments = [rule.named_arguments() for rule in rules(node) if not rule.foreign]
    exists = {
        "applied": True,
        "learning_rate": bool(arguments),
        "momentum": bool(arguments) and momentum_of(arguments[0]) is not None,
        "grad_norm": any(Trait.MEASURES_NORM in stage.traits for stage in stages(node)),
    }
    return [name for name in clocks.READINGS if exists[name]]


class Row(NamedTuple):
    leaf: str
    shape: tuple[int, ...] | str
    dtype: str
    stages: str
    state_bytes: int


def describe(tx: Transform, params: Any = None) -> Table:
    """A table of each leaf's stages and bytes of state or, without `params`, of the stages.

    It allocates no state. The total includes the clock and the stages' scalars.

    Examples:
        >>> tx = jr.chain(jr.freeze("b"), jr.clip(1.0), jr.adam(1e-3))
        >>> jr.describe(tx, {"w": jnp.ones((8, 4)), "b": jnp.ones(4)})
        leaf   shape   dtype    stages      state bytes
        b      (4,)    float32  frozen                0
        w      (8, 4)  float32  clip, adam          256
        total                                       312
    """
    if params is None:
        return stage_table(node_of(tx))
    shapes = jax.eval_shape(lambda same: same, params)
    plan = Plan(node_of(tx), Flat(shapes))
    sizes: Counter[Path | None] = Counter()
    for path, array in jax.eval_shape(lambda weights: unpacked(tx.init(weights)), shapes).items():
        owner = None if path[0] == states.CLOCK else owner_of(path, plan.shapes)
        sizes[owner] += math.prod(array.shape) * array.dtype.itemsize
    names = {unit.path: ", ".join(p.name for p in unit.placements) for unit in plan.units}
    names |= dict.fromkeys(plan.frozen, "frozen")
    rows = [
        Row(label(path), leaf.shape, str(leaf.dtype), names.get(path, "untouched"), sizes[path])
        for path, leaf in plan.shapes.items()
    ]
    headers = [name.replace("_", " ") for name in Row._fields]
    return Table.of(headers, [*rows, Row("total", "", "", "", sizes.total())])
