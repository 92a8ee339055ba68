"""The `samples=` and `epoch_end=` keywords of `update`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_rules.core.sharding import Axes
from jaxopt_rules.hyper import counter
from jaxopt_rules.hyper.ranges import COUNT, Traced, number, whole_number


def sample_words(samples: Any) -> tuple[Any, Any]:
    """`samples` as a counter, and, if only the run can tell, whether it is a count at all."""
    checked = number("samples", samples, COUNT)
    if not isinstance(checked, Traced):
        return counter.of(whole_number("samples", samples, COUNT)), None
    is_count = jnp.isfinite(samples) & (samples >= 0)
    return counter.of(jnp.where(is_count, samples, 0)), is_count


def is_usable(words: jax.Array, is_count: jax.Array, axes: Axes) -> jax.Array:
    """Whether there are any samples. Some devices may have none, as long as others do."""
    present, broken = jnp.any(words != 0), ~is_count
    if axes:
        present, broken = lax.psum(jnp.stack([present, broken]).astype(jnp.int32), axes) > 0
    return present & ~broken


def epoch_flag(epoch_end: Any) -> Any:
    """`epoch_end` as an array, or `None` if it is known to be false."""
    flag = epoch_end if isinstance(epoch_end, jax.Array) else np.asarray(epoch_end)
    if flag.shape or flag.dtype.kind not in "biu":
        raise TypeError(f"epoch_end must be True or False, not {epoch_end!r}.")
    return flag.astype(bool) if isinstance(flag, jax.Array) or flag else None
