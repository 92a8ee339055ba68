"""Adding updates to weights."""

from typing import Any

import jax

from jaxopt_rules.core.numerics import usual_promotion
from jaxopt_rules.core.trees import Flat, align, as_arrays


@jax.jit(inline=True)
@usual_promotion()
def apply_updates(params: Any, updates: Any) -> Any:
    """`params + updates`, leaf by leaf. Each weight keeps its type, and a `None` update skips it.

    Examples:
        >>> jr.apply_updates({"w": jnp.ones(2)}, {"w": jnp.array([0.5, -0.5])})["w"].tolist()
        [1.5, 0.5]
    """
    weights = Flat(as_arrays(params))
    steps = align(weights, Flat(as_arrays(updates)), "an update")
    return weights.replace({path: _add(weights.leaves[path], step) for path, step in steps.items()})


def _add(weight: jax.Array, update: Any) -> jax.Array:
    if update is None or update.dtype == jax.dtypes.float0:
        return weight
    total = weight + update
    if total.dtype != weight.dtype:
        total = total.astype(weight.dtype)
    # A Python number must stay weakly typed, or the caller's jit would trace a second time.
    return weight.at[...].set(total) if jax.typeof(weight).weak_type else total


def apply_gradients(train_state: Any, grads: Any, **keywords: Any) -> Any:
    """One step of a Flax `TrainState`, whose own `apply_gradients` passes `update` no keywords.

    Use it for `samples=` and `epoch_end=`.
    """
    tx = train_state.tx
    with_keywords = tx._replace(update=lambda *args: tx.update(*args, **keywords))
    return train_state.replace(tx=with_keywords).apply_gradients(grads=grads).replace(tx=tx)
