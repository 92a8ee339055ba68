"""What the state holds: `{stage: {slot: tree like the weights}}`, the clock and the masters."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rules.core import packing, sharding
from jaxopt_rules.core.layout import Layout
from jaxopt_rules.core.master import is_narrow
from jaxopt_rules.core.numerics import is_float, wide
from jaxopt_rules.core.plan import Placement, Plan
from jaxopt_rules.core.stage import WEIGHTS, Node
from jaxopt_rules.core.trees import Flat, Path, as_arrays, blaming
from jaxopt_rules.hyper import clock as clocks

State = dict[str, Any]

CLOCK = "clock"
MASTER = "master"
LATEST_STAMP = "latest_stamp"
RESERVED = (CLOCK, MASTER, packing.STACKS)


def layout_of(placement: Placement) -> Layout:
    return Layout.of(placement.stage.kernel, placement.options)


def has_memory(placement: Placement) -> bool:
    stage = placement.stage
    return bool(stage.kernel.slots or stage.tallies or stage.foreign)


def tallies_of(placement: Placement) -> dict[str, Any]:
    """The first value of each scalar that a stage keeps. Those that are not floats are uint32."""
    stamp = {LATEST_STAMP: (0, 0)} if layout_of(placement).catch_up else {}
    return dict(placement.stage.tallies) | stamp


def first_values(placement: Placement, dtype: Any) -> dict[str, Any]:
    """What each of a stage's arrays is first filled with: a scalar, or `WEIGHTS`."""
    arguments = placement.stage.named_arguments()

    def resolved(fill: Any) -> Any:
        if fill == WEIGHTS or not isinstance(fill, str):
            return fill
        return arguments[fill].read(clocks.start(dtype)).at(jnp.ones((), dtype), dtype)

    fills = {name: resolved(slot.fill) for name, slot in placement.stage.kernel.slots}
    return layout_of(placement).first_values(fills)


def slot_types(plan: Plan) -> packing.Slots:
    """The shape and dtype of every array that is kept for a leaf."""
    narrow = [unit for unit in plan.units if plan.has_rule and is_narrow(unit.dtype)]
    slots: packing.Slots = {(MASTER,): {u.path: (u.shape, wide(u.dtype)) for u in narrow}}
    for placement in plan.placements:
        layout = layout_of(placement)
        slots |= {(placement.name, name): {} for name in layout.names}
        for unit in placement.units if layout.names or placement.stage.accepts else ():
            with blaming(placement.name, unit.path):
                if placement.stage.accepts:
                    placement.stage.accepts(unit.shape)
                arrays = layout.arrays(unit.shape, wide(unit.dtype), unit.is_lazy)
            for name, array in arrays.items():
                slots[placement.name, name][unit.path] = array
    return slots


def init(node: Node, params: Any) -> State:
    weights = Flat(as_arrays(params))
    plan, arrays = Plan(node, weights), weights.arrays
    plan.check_selections()
    dtype = np.result_type(np.float32, *{wide(a.dtype) for a in arrays.values() if is_float(a)})
    kept = [placement for placement in plan.placements if has_memory(placement)]

    fills: dict[Path, Any] = {(MASTER,): 0.0}
    for placement in kept:
        fills |= {(placement.name, name): v for name, v in first_values(placement, dtype).items()}
    slots = {
        slot: {path: _filled(arrays[path], fills[slot], *kind) for path, kind in types.items()}
        for slot, types in slot_types(plan).items()
    }
    # `optax.tree_map_params` learns the layout from a leafless tree, which cannot show whether
    # there will be masters or stacks. A leaf in their place lines up with any answer.
    state: State = {MASTER: None if arrays else jnp.zeros(())}
    if is_packed(plan.placements):
        state[packing.STACKS] = packing.pack(plan, slots) if arrays else jnp.zeros(())

    def tree_of(slot: Path) -> Any:
        tree = weights.holding(slots[slot])
        return packing.pruned(tree) if arrays and packing.STACKS in state else tree

    if slots[MASTER,]:
        state[MASTER] = tree_of((MASTER,))

    scalars = {CLOCK: clocks.start(dtype)} | {p.name: _first_tallies(p, dtype) for p in kept}
    state |= sharding.replicate_beside(list(arrays.values()), scalars)
    for placement in kept:
        name, stage = placement.name, placement.stage
        state[name] |= {key: tree_of((name, key)) for key in layout_of(placement).names}
        if stage.foreign:
            own = {unit.path: _widened(arrays[unit.path]) for unit in placement.units}
            state[name] = stage.foreign.init(weights.holding(own))
    return state


def _first_tallies(placement: Placement, dtype: Any) -> dict[str, jax.Array]:
    return {
        name: jnp.array(first, dtype if isinstance(first, float) else jnp.uint32)
        for name, first in tallies_of(placement).items()
    }


def _filled(weight: Any, fill: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return (
        _widened(weight)
        if isinstance(fill, str)
        else sharding.full_beside(weight, shape, fill, dtype)
    )


def _widened(weight: Any) -> jax.Array:
    if isinstance(weight, jax.ShapeDtypeStruct):
        return jnp.zeros_like(weight, wide(weight.dtype))
    # A copy, since a buffer that is both weight and state could not be donated.
    return jnp.array(weight, wide(weight.dtype))


def is_packed(placements: list[Placement]) -> bool:
    return any(placement.options.pack for placement in placements)


def clock_of(state: Any) -> clocks.Clock:
    if not isinstance(state, Mapping) or CLOCK not in state:
        _check_keys("The state", state, [CLOCK, MASTER])
    return state[CLOCK]


def check_stages(state: Any, placements: list[Placement]) -> None:
    kept = [placement for placement in placements if has_memory(placement)]
    stacks = [packing.STACKS] if is_packed(placements) else []
    _check_keys("The state", state, [CLOCK, MASTER, *stacks, *(p.name for p in kept)])
    for placement in kept:
        if not placement.stage.foreign:
            names = [*layout_of(placement).names, *tallies_of(placement)]
            _check_keys(f"The state of {placement.name}", state[placement.name], names)


def _check_keys(what: str, found: Any, expected: list[str]) -> None:
    if not isinstance(found, Mapping) or set(found) != set(expected):
        has = sorted(found) if isinstance(found, Mapping) else f"a {type(found).__name__}"
        raise ValueError(
            f"{what} should hold {sorted(expected)}, but holds {has}. "
            "It must come from this chain's init."
        )
