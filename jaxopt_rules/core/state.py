"""The layout of the state: `{stage: {slot: tree like the weights}}`, the clock and remainders."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rules.core import sharding
from jaxopt_rules.core.numerics import is_float, wide
from jaxopt_rules.core.plan import Placement, Plan, Unit
from jaxopt_rules.core.remainder import is_narrow
from jaxopt_rules.core.stage import Node, Slot, Stage
from jaxopt_rules.core.trees import Flat, Path, quoted
from jaxopt_rules.hyper import clock as clocks

State = dict[str, Any]

CLOCK = "clock"
REMAINDER = "remainder"


def has_memory(stage: Stage) -> bool:
    return bool(stage.kernel.slots or stage.tallies or stage.foreign)


def slot_shapes(slot: Slot, units: list[Unit]) -> dict[Path, tuple[int, ...]]:
    shapes = {unit.path: slot.shape(unit.shape) if slot.shape else unit.shape for unit in units}
    return {path: tuple(shape) for path, shape in shapes.items() if shape is not None}


def narrow_units(plan: Plan) -> list[Unit]:
    return [unit for unit in plan.units if plan.has_rule and is_narrow(unit.dtype)]


def first_tallies(stage: Stage, dtype: Any) -> dict[str, jax.Array]:
    return {
        name: jnp.array(first, dtype if isinstance(first, float) else jnp.uint32)
        for name, first in stage.tallies
    }


def first_value(slot: Slot, stage: Stage, clock: clocks.Clock) -> Any:
    if not isinstance(slot.fill, str):
        return slot.fill
    dtype = clocks.precision(clock)
    return stage.named_arguments()[slot.fill].read(clock).at(jnp.ones((), dtype), dtype)


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) else jnp.asarray(leaf)


def init(node: Node, params: Any) -> State:
    weights = Flat(jax.tree.map(_as_array, params))
    plan = Plan(node, weights)
    plan.check_selections()
    arrays = weights.arrays
    dtype = np.result_type(np.float32, *{wide(a.dtype) for a in arrays.values() if is_float(a)})
    clock = clocks.start(dtype)

    def beside_weights(tree: Any) -> Any:
        return sharding.replicate_beside(list(arrays.values()), tree)

    def filled(slot: Slot, units: list[Unit], fill: Any) -> Any:
        def one(weight: Any, shape: tuple[int, ...]) -> jax.Array:
            if shape == weight.shape:
                return sharding.full_like(weight, fill, wide(weight.dtype))
            return beside_weights(jnp.full(shape, fill, wide(weight.dtype)))

        shapes = slot_shapes(slot, units)
        return weights.holding({path: one(arrays[path], shape) for path, shape in shapes.items()})

    def memory_of(placement: Placement) -> Any:
        stage, units = placement.stage, placement.units
        if stage.foreign:
            return stage.foreign.init(
                weights.holding({unit.path: _widened(arrays[unit.path]) for unit in units})
            )
        slots = {
            name: filled(slot, units, first_value(slot, stage, clock))
            for name, slot in stage.kernel.slots
        }
        return {**slots, **beside_weights(first_tallies(stage, dtype))}

    state = {p.name: memory_of(p) for p in plan.placements if has_memory(p.stage)}
    narrow = narrow_units(plan)
    # `optax.tree_map_params` learns the layout from a leafless tree, which cannot show whether
    # there will be remainders. A leaf here lines up with either answer.
    absent = None if arrays else jnp.zeros(())
    remainders = filled(Slot(), narrow, 0.0) if narrow else absent
    return {CLOCK: beside_weights(clock), REMAINDER: remainders, **state}


def _widened(weight: Any) -> Any:
    if isinstance(weight, jax.ShapeDtypeStruct):
        return weight.update(dtype=wide(weight.dtype))
    # A copy, since a buffer that is both weight and state could not be donated.
    return jnp.array(weight, wide(weight.dtype))


def check_keys(what: str, found: Any, expected: Any) -> None:
    if not isinstance(found, Mapping) or set(found) != set(expected):
        has = sorted(found) if isinstance(found, Mapping) else f"a {type(found).__name__}"
        raise ValueError(
            f"{what} should hold {sorted(expected)}, but holds {has}. "
            "It must come from this chain's init."
        )


def clock_of(state: Any) -> clocks.Clock:
    if not isinstance(state, Mapping) or CLOCK not in state:
        check_keys("The state", state, [CLOCK, REMAINDER])
    return state[CLOCK]


def check_stages(state: Any, placements: list[Placement]) -> None:
    kept = [placement for placement in placements if has_memory(placement.stage)]
    check_keys("The state", state, [CLOCK, REMAINDER, *(placement.name for placement in kept)])
    for placement in kept:
        stage = placement.stage
        if not stage.foreign:
            names = dict(stage.kernel.slots) | dict(stage.tallies)
            check_keys(f"The state of {placement.name}", state[placement.name], names)


class Store:
    """One slot during a step: its arrays by path, checked against the weights."""

    def __init__(self, name: str, tree: Any, shapes: Mapping[Path, Any], unknown: Any) -> None:
        self._flat = Flat(tree)
        self.arrays = self._flat.arrays
        for path in [*shapes, *(p for p in self.arrays if p not in shapes and not unknown(p))]:
            found = self.arrays[path].shape if path in self.arrays else None
            if found != shapes.get(path):
                raise ValueError(
                    f"The state's {name} should hold {_worded(shapes.get(path))} at "
                    f"{quoted(path)}, but holds {_worded(found)}. It was made for other weights."
                )

    def tree(self) -> Any:
        return self._flat.replace(self.arrays)


def _worded(shape: tuple[int, ...] | None) -> str:
    return "nothing" if shape is None else f"shape {shape}"


class Memory:
    """The state during a step. It is handed back in exactly the structure that it came in."""

    def __init__(self, state: State, plan: Plan, has_weights: bool) -> None:
        check_stages(state, plan.placements)
        self.clock = state[CLOCK]

        def unknown(path: Path) -> bool:
            # With neither a weight nor a gradient, nothing is known of a leaf.
            return not has_weights and plan.weights.is_none_at(path)

        self.stages: dict[str, Any] = {}
        for placement in plan.placements:
            name, stage = placement.name, placement.stage
            if has_memory(stage):
                self.stages[name] = state[name] if stage.foreign else dict(state[name])
            for key, slot in stage.kernel.slots:
                shapes = slot_shapes(slot, placement.units)
                self.stages[name][key] = Store(f"{name}/{key}", state[name][key], shapes, unknown)

        self._remainders = state[REMAINDER]
        if not plan.shapes:
            return
        if has_weights:
            shapes = slot_shapes(Slot(), narrow_units(plan))
            self._remainders = Store(REMAINDER, state[REMAINDER], shapes, unknown)
        elif self._remainders is not None:
            raise ValueError(
                "16-bit weights lose small steps unless the update can see them: "
                "call update(grads, state, params)."
            )

    @property
    def remainders(self) -> dict[Path, jax.Array]:
        return self._remainders.arrays if isinstance(self._remainders, Store) else {}

    def state(self, clock: clocks.Clock) -> State:
        state = {CLOCK: clock, REMAINDER: self._remainders, **self.stages}
        return jax.tree.map(lambda node: node.tree() if isinstance(node, Store) else node, state)
