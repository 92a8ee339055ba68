"""One stage's turn in a step: its scalars once, then its kernel on each leaf."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_rules.core import draws, kernel
from jaxopt_rules.core.flow import Flow, Leaf, groups
from jaxopt_rules.core.numerics import both, choose, product
from jaxopt_rules.core.plan import Placement
from jaxopt_rules.core.stage import Phase
from jaxopt_rules.core.trees import label, quoted

COUNT = "count"


class Turn:
    def __init__(self, flow: Flow, placement: Placement) -> None:
        self.flow, self.stage, self.name = flow, placement.stage, placement.name
        self.options = placement.options
        self.all_leaves = [flow.leaves[unit] for unit in placement.units]
        self.memory = flow.memory.stages.get(self.name, {})
        self.tallies = {name: self.memory[name] for name, _ in self.stage.tallies}
        arguments = self.stage.named_arguments().items()
        size = flow.batch_size() if any(reading.scale for _, reading in arguments) else None
        self.arguments = {name: reading.at(size, flow.dtype) for name, reading in arguments}

    @property
    def leaves(self) -> list[Leaf]:
        """The stage's leaves that have a gradient on this step."""
        return [leaf for leaf in self.all_leaves if leaf.value is not None]

    def run(self) -> None:
        if self.stage.run is not None:
            self.stage.run(self)
        elif self.stage.phase is Phase.RULE:
            self._run_rule()
        elif self.stage.phase is Phase.STEP:
            for group in groups(self.leaves, lambda leaf: (id(leaf.rate), id(leaf.multiplier))):
                self._prepare_and_advance(group, self._step_rate(group[0]), self.flow.is_open)
        else:
            self._prepare_and_advance(self.leaves, None, self.flow.is_open)

    def _run_rule(self) -> None:
        rate = self.arguments["learning_rate"]
        awake = rate != 0 if self.options.rests_at_zero_rate else None
        self.flow.awake.append(awake)
        for leaf in self.leaves:
            leaf.rate = rate
        for group in groups(self.leaves, lambda leaf: id(leaf.is_open)):
            is_open = both(group[0].is_open, awake)
            for leaf in group:
                leaf.is_open = is_open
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
        if self.stage.prepare is not None:
            scalars |= self.stage.prepare(kernel.Scalars(dict(self.stage.kernel.flags) | scalars))
        self.keep({name: scalars[name] for name in self.tallies}, is_open)
        self.advance(leaves, scalars)

    def keep(self, tallies: Mapping[str, Any], is_open: Any) -> None:
        """Store the stage's scalars."""
        for name, value in tallies.items():
            old = self.tallies[name]
            self.memory[name] = choose(is_open, jnp.asarray(value).astype(old.dtype), old)

    def advance(self, leaves: list[Leaf], scalars: Mapping[str, Any]) -> None:
        """Run the kernel on `leaves`, and store their memory if the gate is open."""
        stores = {name: self.memory[name].arrays for name, _ in self.stage.kernel.slots}
        stream = None
        if self.stage.seed is not None:
            stream = draws.fold(tuple(draws.words_of(self.name)), *self.stage.seed, scalars[COUNT])
        for group in groups(leaves, lambda leaf: id(leaf.is_open)):
            is_open = both(self.flow.is_open, group[0].is_open)
            for leaf in group:
                path = leaf.unit.path
                operands = kernel.Operands(
                    leaf.value,
                    leaf.pending,
                    leaf.weight,
                    {name: arrays[path] for name, arrays in stores.items() if path in arrays},
                    is_open if stores else None,
                    stream and (stream, *draws.words_of(label(path))),
                )
                try:
                    leaf.value, stored = kernel.run(
                        self.stage.kernel, self.flow.site(leaf), scalars, operands
                    )
                except Exception as error:
                    error.add_note(f"Raised by {self.name} on the weight at {quoted(path)}.")
                    raise
                leaf.pending = kernel.Pending()
                for name, array in stored.items():
                    stores[name][path] = array


def momentum_of(arguments: Mapping[str, Any]) -> Any:
    return arguments.get("momentum", arguments.get("b1"))
