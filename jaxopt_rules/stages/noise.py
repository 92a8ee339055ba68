"""Stages that add Gaussian noise.

A draw depends on the key, the stage's name, the leaf's path and the number of calls that have
reached the stage, and on nothing else.
"""

from typing import Any

import jax

from jaxopt_rules.core.factory import prints_as_call
from jaxopt_rules.core.rule import rule
from jaxopt_rules.core.transform import Transform


@prints_as_call
def gradient_noise(stddev: Any, key: Any, *, where: Any = None) -> Transform:
    """Add noise of deviation `stddev` to the gradient. `key` is an integer or a PRNG key.

    Neelakantan et al. 2015, arXiv 1511.06807, let it fade:

    Examples:
        >>> tx = jr.gradient_noise(lambda step: 0.1 / (1 + step) ** 0.275, key=0)
    """
    return _noise("gradient_noise", "gradient", stddev, key, where)


@prints_as_call
def parameter_noise(stddev: Any, key: Any, *, where: Any = None) -> Transform:
    """Add noise of deviation `stddev` to the weights. It ignores the rate and enters no buffer."""
    return _noise("parameter_noise", "step", stddev, key, where)


def _noise(name: str, phase: str, stddev: Any, key: Any, where: Any) -> Transform:
    if key is None:
        raise TypeError("key must be an integer or one PRNG key, not None.")
    return rule(name, _add, elementwise=True, phase=phase, key=key, where=where, stddev=stddev)


def _add(value: jax.Array, param: Any, memory: Any, h: Any) -> jax.Array:
    return value + h.stddev * h.normal()
