"""The `(init, update)` pair that users hold."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import optax

from jaxopt_rules.core import engine, minibatch
from jaxopt_rules.core import state as states
from jaxopt_rules.core.numerics import usual_promotion
from jaxopt_rules.core.stage import Chain, Node, Trait, nodes, stages
from jaxopt_rules.core.table import stage_table


@dataclass(frozen=True)
class _Init:
    node: Node = field(repr=False)

    @usual_promotion()
    def __call__(self, params: Any) -> states.State:
        return states.init(self.node, params)


@dataclass(frozen=True)
class _Update:
    node: Node = field(repr=False)
    text: str = field(compare=False)

    @usual_promotion()
    def __call__(
        self,
        grads: Any,
        state: states.State,
        params: Any = None,
        *,
        samples: Any = None,
        epoch_end: Any = False,
        **extra: Any,
    ) -> tuple[Any, states.State]:
        if samples is None:
            samples = self._fixed_samples
        words, is_count = (None, None) if samples is None else minibatch.sample_words(samples)
        # Schedules are the user's code, so they run outside the compiled step: they may branch on
        # the count when un-jitted, and new values compile nothing.
        clock = states.clock_of(state)
        node = jax.tree.map(lambda argument: argument.read(clock), self.node)
        inputs = engine.Inputs(
            node, grads, state, params, words, is_count, minibatch.epoch_flag(epoch_end)
        )
        if self._has_optax_stages:
            return engine.step(inputs, extra)
        return engine.compiled_step(inputs)

    @functools.cached_property
    def _has_optax_stages(self) -> bool:
        return any(stage.foreign for stage in stages(self.node))

    @functools.cached_property
    def _fixed_samples(self) -> int | None:
        for node in nodes(self.node):
            if isinstance(node, Chain) and node.options.samples:
                return node.options.samples
        for stage in stages(self.node):
            for argument in stage.arguments:
                if argument.needs_samples or Trait.NEEDS_SAMPLES in stage.traits:
                    raise ValueError(
                        f"{stage.name}'s {argument.name} depends on the minibatch size. Pass "
                        "samples= to update or to jr.apply_gradients, or fix it with "
                        "chain(..., samples=)."
                    )
        return None


class Transform(optax.GradientTransformationExtraArgs):
    """A pure `(init, update)` pair, which goes wherever an optax optimizer does.

    `init(params)` gives the state. `update(grads, state, params=None, *, samples=None,
    epoch_end=False, **extra)` gives the updates and the next state. Transforms that were built
    alike are equal and hash alike.
    """

    @classmethod
    def of(cls, node: Node, text: str) -> "Transform":
        return cls(_Init(node), _Update(node, text))

    def __repr__(self) -> str:
        return self.update.text if is_ours(self) else super().__repr__()

    def _repr_html_(self) -> str | None:
        return stage_table(self.update.node)._repr_html_() if is_ours(self) else None


def is_ours(value: Any) -> bool:
    """False too for one of our pairs after `_replace` has swapped half of it."""
    halves = getattr(value, "init", None), getattr(value, "update", None)
    return isinstance(halves[0], _Init) and isinstance(halves[1], _Update)


def node_of(transform: Any) -> Node:
    if not is_ours(transform):
        raise TypeError(
            f"Expected a jaxopt_rules stage or chain, not {transform!r}. "
            "An optax optimizer becomes one through from_optax."
        )
    return transform.update.node
