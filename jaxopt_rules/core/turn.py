"""One stage's turn in a step: its scalars once, then its kernel on each leaf."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rules.core import draws, kernel, storage
from jaxopt_rules.core import state as states
from jaxopt_rules.core.context import Scalars, Site
from jaxopt_rules.core.flow import Flow
from jaxopt_rules.core.leaf import Leaf, groups
from jaxopt_rules.core.numerics import both, choose, product, wide
from jaxopt_rules.core.plan import Placement
from jaxopt_rules.core.stage import COUNT, Phase, Trait
from jaxopt_rules.core.trees import blaming, label, quoted
from jaxopt_rules.hyper import clock as clocks


class Turn:
    def __init__(self, flow: Flow, placement: Placement) -> None:
        self.flow, self.stage, self.name = flow, placement.stage, placement.name
        self._options, self._layout = placement.options, states.layout_of(placement)
        if self._options.dense_steps and self.stage.phase is Phase.STEP:
            flow.leaves = [
                leaf.densified(flow.memory) if placement in leaf.unit.placements else leaf
                for leaf in flow.leaves
            ]
        self.all_leaves = [leaf for leaf in flow.leaves if placement in leaf.unit.placements]
        self._kept = flow.memory.stages.get(self.name, {})
        self.tallies = {name: self._kept[name] for name in states.tallies_of(placement)}
        arguments = self.stage.named_arguments().items()
        size = flow.batch_size() if any(reading.scale for _, reading in arguments) else None
        self.arguments = {name: reading.at(size, flow.dtype) for name, reading in arguments}

    @property
    def leaves(self) -> list[Leaf]:
        """The stage's leaves that have a gradient on this step."""
        return [leaf for leaf in self.all_leaves if leaf.value is not None]

    def run(self) -> None:
        self._check_leaves()
        if self.stage.run is not None:
            self.stage.run(self)
        elif self.stage.phase is Phase.RULE:
            self._run_rule()
        elif self.stage.phase is Phase.STEP:
            for group in groups(self.leaves, lambda leaf: (id(leaf.rate), id(leaf.multiplier))):
                self._prepare_and_advance(group, self._step_rate(group[0]), self.flow.is_open)
        else:
            self._prepare_and_advance(self.leaves, None, self.flow.is_open)

    def _check_leaves(self) -> None:
        traits = self.stage.traits
        for leaf in self.leaves:
            if leaf.rows is not None and traits & (Trait.ALL_ROWS | Trait.WHOLE_LEAF):
                trouble = "is lazy and has Rows for its gradient"
            elif Trait.WHOLE_LEAF in traits and self.flow.split_axes(leaf):
                trouble = f"is split over {self.flow.split_axes(leaf)}; use jit with a mesh"
            else:
                continue
            raise ValueError(
                f"{self.name} needs whole arrays, but the weight at {quoted(leaf.unit.path)} "
                f"{trouble}. (A rule of your own works on parts if it says elementwise=True.)"
            )

    def _run_rule(self) -> None:
        rate = self.arguments["learning_rate"]
        awake = rate != 0 if self._options.rests_at_zero_rate else None
        self.flow.awake.append(awake)
        for group in groups(self.leaves, lambda leaf: id(leaf.is_open)):
            is_open = both(group[0].is_open, awake)
            for leaf in group:
                leaf.rate, leaf.is_open = rate, is_open
        by_multiplier = groups(self.leaves, lambda leaf: id(leaf.multiplier))
        rates = [product(rate, group[0].multiplier) for group in by_multiplier]
        for group, own_rate in zip(by_multiplier, rates, strict=True):
            self._prepare_and_advance(group, own_rate, both(self.flow.is_open, awake))
        if "learning_rate" not in self.flow.readings:
            self._report(rates[0] if len(rates) == 1 else rate)

    def _report(self, rate: jax.Array) -> None:
        self.flow.readings["learning_rate"] = rate
        momentum = momentum_of(self.arguments)
        if momentum is not None:
            self.flow.readings["momentum"] = getattr(momentum, "value", momentum)

    def _step_rate(self, leaf: Leaf) -> jax.Array | None:
        rate = self.arguments.get("learning_rate", leaf.rate)
        return None if rate is None else product(rate, leaf.multiplier)

    def _prepare_and_advance(self, leaves: list[Leaf], rate: Any, is_open: Any) -> None:
        scalars = {**self.arguments, **self.tallies}
        if rate is not None:
            scalars["learning_rate"] = rate
        if COUNT in scalars:
            scalars[COUNT] = scalars[COUNT] + 1
        if self._layout.catch_up:
            fade = scalars[self._layout.catch_up].log
            scalars[states.LATEST_STAMP] = storage.advance_stamp(scalars[states.LATEST_STAMP], fade)
        if self.stage.prepare is not None:
            scalars |= self.stage.prepare(Scalars(dict(self.stage.kernel.flags) | scalars))
        self.keep({name: scalars[name] for name in self.tallies}, is_open)
        self.advance(leaves, scalars)

    def keep(self, tallies: Mapping[str, Any], is_open: Any) -> None:
        """Store the stage's scalars."""
        for name, value in tallies.items():
            old = self.tallies[name]
            self._kept[name] = choose(is_open, jnp.asarray(value).astype(old.dtype), old)

    def advance(self, leaves: list[Leaf], scalars: Mapping[str, Any]) -> None:
        """Run the kernel on `leaves`, and store their memory if the gate is open."""
        shared = self._setting(scalars)
        for group in groups(leaves, lambda leaf: id(leaf.is_open)):
            is_open = both(self.flow.is_open, group[0].is_open) if self._layout.names else None
            for leaf in group:
                setting = shared._replace(pending=leaf.pending, is_open=is_open, rows=leaf.rows)
                with blaming(self.name, (leaf.members or [leaf.unit.path])[0]):
                    self._advance_leaf(leaf, setting)

    def _setting(self, scalars: Mapping[str, Any]) -> kernel.Setting:
        noise = dither = stamps = None
        if self.stage.seed is not None:
            noise = draws.fold(tuple(draws.words_of(self.name)), *self.stage.seed, scalars[COUNT])
        if self._layout.words:
            dither = clocks.count(self.flow.memory.clock, "steps")[0]
        if self._layout.catch_up:
            stamps = self.tallies[states.LATEST_STAMP], scalars[states.LATEST_STAMP]
        return kernel.Setting(scalars, kernel.Pending(), None, None, noise, dither, stamps)

    def _advance_leaf(self, leaf: Leaf, setting: kernel.Setting) -> None:
        unit, path = leaf.unit, leaf.unit.path
        masks = tuple(
            (name, mask is None or mask in unit.selected_by) for name, mask in self.stage.masks
        )
        is_stack = leaf.members is not None
        site = Site(wide(unit.dtype), self.flow.split_axes(leaf), self._layout, masks, is_stack)
        slots = {name: self.flow.memory.slots[self.name, name] for name in self._layout.names}
        memory = {name: arrays[path] for name, arrays in slots.items() if path in arrays}
        salt = None
        if setting.noise is not None:
            salts = np.stack([draws.words_of(label(member)) for member in leaf.members or [path]])
            salt = salts if is_stack else salts[0]
        operands = kernel.Operands(leaf.value, leaf.weight, memory, salt)
        leaf.value, stored = kernel.run(self.stage.kernel, site, setting, operands)
        leaf.pending = kernel.Pending()
        for name, array in stored.items():
            slots[name][path] = array


def momentum_of(arguments: Mapping[str, Any]) -> Any:
    return arguments.get("momentum", arguments.get("b1"))
