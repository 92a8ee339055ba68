"""Stages that add Gaussian noise.

A draw depends on the key, the stage's name, the leaf's path and the number of calls that have
reached the stage, and on nothing else.
"""

from typing import Any

import jax

from jaxopt_rules.core.draws import Seed
from jaxopt_rules.core.rule import rule
from jaxopt_rules.core.transform import Transform, prints_as_call


@prints_as_call
def gradient_noise(stddev: Any, key: Any, *, where: Any = None) -> Transform:
    """Add noise of deviation `stddev` to the gradient. `key` is an integer or a PRNG key.

    Neelakantan et al. 2015, arXiv 1511.06807, let it fade:

    >>> tx = jr.gradient_noise(lambda step: 0.1 / (1 + step) ** 0.275, key=0)
    """
    seed = Seed.of(key)
    return rule("gradient_noise", _add, phase="gradient", key=seed, where=where, stddev=stddev)


@prints_as_call
def parameter_noise(stddev: Any, key: Any, *, where: Any = None) -> Transform:
    """Add noise of deviation `stddev` to the weights. It ignores the rate and enters no buffer."""
    seed = Seed.of(key)
    return rule("parameter_noise", _add, phase="step", key=seed, where=where, stddev=stddev)


def _add(value: jax.Array, param: Any, memory: Any, h: Any) -> jax.Array:
    return value + h.stddev * h.normal()
