"""What passes from stage to stage during one step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_rules.core import norms
from jaxopt_rules.core.leaf import Leaf, groups
from jaxopt_rules.core.memory import Memory
from jaxopt_rules.core.numerics import both, either
from jaxopt_rules.core.plan import Plan
from jaxopt_rules.core.sharding import Axes, varying_axes
from jaxopt_rules.hyper import clock as clocks
from jaxopt_rules.hyper import counter
from jaxopt_rules.hyper.fence import computed_once


@dataclass
class Flow:
    """`is_open` is `None` while no gate has spoken, and `skipped` while none could skip."""

    plan: Plan
    memory: Memory
    leaves: list[Leaf]
    samples: jax.Array | None
    epoch_end: jax.Array | None
    keywords: Mapping[str, Any]
    # Device axes over which the gradients are yet to be averaged.
    unreduced: Axes
    is_open: Any = None
    skipped: Any = None
    # For each rule, whether it is awake: some rest while their rate is zero.
    awake: list[Any] = field(default_factory=list)
    readings: dict[str, Any] = field(default_factory=dict)
    _norms: list[tuple[list[Any], norms.Norm]] = field(default_factory=list)

    @property
    def dtype(self) -> Any:
        return clocks.precision(self.memory.clock)

    def batch_size(self) -> jax.Array:
        """The samples behind the gradient as it now stands; 1 where there is no count."""
        if self.samples is None:
            return jnp.ones((), self.dtype)
        return jnp.maximum(counter.to_float(self.samples, self.dtype), 1)

    def host_keywords(self) -> dict[str, Any]:
        """Every keyword of the call, for optax stages."""
        samples = None if self.samples is None else counter.to_int32(self.samples)
        given = {"samples": samples, "epoch_end": self.epoch_end}
        return {**self.keywords, **{name: v for name, v in given.items() if v is not None}}

    def wait_unless(self, condition: Any) -> None:
        """Close the gate: later stages keep their state and the update is zero."""
        self.is_open = computed_once(both(self.is_open, condition))

    def skip_unless(self, condition: Any) -> None:
        """Close the gate and count a skipped step, unless it was closed already."""
        self.skipped = either(self.skipped, both(self.is_open, ~condition))
        self.wait_unless(condition)

    def split_axes(self, leaf: Leaf) -> Axes:
        """The `pmap` or `shard_map` axes along which devices hold different parts of the leaf."""
        split = {*varying_axes(leaf.value), *(leaf.unit.options.sharded_over or ())}
        return tuple(sorted(split - set(self.unreduced)))

    def norm(self, leaves: list[Leaf]) -> norms.Norm:
        """The norm of `leaves` before any pending clip. Stages that ask the same share one pass."""
        asked = [part for leaf in leaves for part in (leaf.value, leaf.pending.factor)]
        for earlier, answer in self._norms:
            if list(map(id, earlier)) == list(map(id, asked)):
                return answer
        alike = groups(leaves, lambda leaf: (self.split_axes(leaf), id(leaf.pending.factor)))
        parts = [
            norms.Part(
                [leaf.value for leaf in group], self.split_axes(group[0]), group[0].pending.factor
            )
            for group in alike
        ]
        self._norms.append((asked, norms.norm(parts, self.dtype)))
        return self._norms[-1][1]
