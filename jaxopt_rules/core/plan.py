"""Decides, from shapes alone, which stages touch which leaves."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rules.core.order import check_complete
from jaxopt_rules.core.selection import Selector
from jaxopt_rules.core.stage import Node, Options, Phase, Stage, Trait, rules
from jaxopt_rules.core.trees import Flat, Path, quoted

# The indices that lead from the outermost chain to one of its parts.
Address = tuple[int, ...]


@dataclass(eq=False)
class Placement:
    """A stage in its chain. `name` is unique there, and is the stage's key in the state."""

    stage: Stage
    address: Address
    branch: Address
    selectors: tuple[Selector, ...]
    options: Options
    name: str = ""
    units: list["Unit"] = field(default_factory=list)

    @cached_property
    def subsets(self) -> list[Selector]:
        """The selectors that set some of the stage's leaves apart from the others."""
        masks = (mask for _, mask in self.stage.masks)
        return [selector for selector in (*masks, self.options.lazy) if selector is not None]


@dataclass(frozen=True, eq=False)
class Unit:
    """An array that the engine trains."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    placements: tuple[Placement, ...]
    options: Options
    # Those of its stages' masks and `lazy` selectors that include it.
    selected_by: frozenset[Selector]

    @property
    def is_lazy(self) -> bool:
        return self.options.lazy in self.selected_by


def placements(node: Node) -> list[Placement]:
    found = list(_walk(node, (), (), (), Options()))
    seen: Counter[str] = Counter()
    for placement in found:
        name = placement.stage.name
        seen[name] += 1
        placement.name = name if seen[name] == 1 else f"{name}_{seen[name]}"
    return found


def _walk(
    node: Node, address: Address, branch: Address, selectors: tuple[Selector, ...], options: Options
) -> Iterator[Placement]:
    if node.where is not None:
        selectors = (*selectors, node.where)
    if isinstance(node, Stage):
        yield Placement(node, address, branch, selectors, options)
        return
    branch, options = address if rules(node) else branch, options.updated(node.options)
    for index, member in enumerate(node.members):
        yield from _walk(member, (*address, index), branch, selectors, options)


class Plan:
    """A chain laid over one tree of weights."""

    def __init__(self, node: Node, weights: Flat) -> None:
        check_complete(node)
        self.weights = weights
        self.shapes = {
            path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            for path, leaf in weights.arrays.items()
        }
        self.placements = placements(node)
        self.has_rule = bool(rules(node))
        self.select = cache(lambda selector: selector.select(self.shapes, weights))
        self.frozen: set[Path] = set()
        self.units = list(self._make_units())
        for unit in self.units:
            for placement in unit.placements:
                placement.units.append(unit)

    def _make_units(self) -> Iterator[Unit]:
        merged = cache(lambda used: reduce(Options.updated, (p.options for p in used), Options()))
        for path, leaf in self.shapes.items():
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                continue
            used = self._stages_of(path)
            if not used:
                continue
            if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
                raise TypeError(
                    f"The weight at {quoted(path)} is complex, and jax.grad would climb along its "
                    "imaginary part. Split it into real and imaginary parts."
                )
            _check_rates(used, path)
            selected_by = frozenset(s for p in used for s in p.subsets if path in self.select(s))
            yield Unit(path, leaf.shape, leaf.dtype, used, merged(used), selected_by)

    def _stages_of(self, path: Path) -> tuple[Placement, ...]:
        offered = [p for p in self.placements if all(path in self.select(s) for s in p.selectors)]
        if not self.has_rule:
            return tuple(offered)
        claims = (
            p for p in offered if p.stage.phase is Phase.RULE or Trait.FREEZES in p.stage.traits
        )
        owner = next(claims, None)
        if owner is None:
            raise ValueError(
                f"The weight at {quoted(path)} has no rule. Add a rule that takes it, or freeze it."
            )
        if Trait.FREEZES in owner.stage.traits:
            self.frozen.add(path)
            return ()
        return tuple(
            p
            for p in offered
            if p is owner
            or (p.stage.phase is not Phase.RULE and owner.address[: len(p.branch)] == p.branch)
        )

    def check_selections(self) -> None:
        """Refuse a glob or a rule that finds nothing. Hosts probe `init` with leafless trees."""
        if not self.shapes:
            return
        for placement in self.placements:
            for selector in (*placement.selectors, *placement.subsets):
                selector.check(self.shapes)
        for placement in self.placements:
            idle = placement.stage.phase is Phase.RULE and not placement.units
            if idle and (self.units or self.frozen):
                raise ValueError(
                    f"The rule {placement.name} wins no leaf. Each leaf goes to the first rule "
                    "that selects it, unless it is frozen."
                )


def _check_rates(used: tuple[Placement, ...], path: Path) -> None:
    if any(p.stage.phase is Phase.RULE and not p.stage.foreign for p in used):
        return
    for stage in (placement.stage for placement in used):
        if Trait.NEEDS_RATE in stage.traits:
            raise ValueError(
                f"{stage.name} takes its rate from the leaf's rule, but the weight at "
                f"{quoted(path)} has no rule of ours. Give {stage.name} a learning_rate=."
            )
