"""Splitting the state over data-parallel devices."""

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxopt_rules.core.state import CLOCK, State


def shard_state(state: State, mesh: Mesh, axis: str) -> State:
    """Split the state over the mesh's `axis`, though the weights are replicated along it (ZeRO-1).

    Each array is split along its first free axis that divides evenly, or else replicated. On a
    mesh with Auto axes, give the step's `jit` the weights' `out_shardings`, or the compiler may
    split them too. Rajbhandari et al. 2020, arXiv 1910.02054.
    """
    if axis not in mesh.axis_names:
        raise ValueError(f"axis must be one of the mesh's, {mesh.axis_names}, but is {axis!r}.")

    def placed(array: jax.Array, may_split: bool) -> jax.Array:
        sharding = (jax.typeof(array) if isinstance(array, jax.core.Tracer) else array).sharding
        spec = [*getattr(sharding, "spec", ()), *[None] * array.ndim][: array.ndim]
        free = [
            index
            for index, length in enumerate(array.shape)
            if spec[index] is None and length % mesh.shape[axis] == 0
        ]
        # Two words are a counter, not a weight's memory.
        if may_split and free and array.size > 2 and axis not in jax.tree.leaves(spec):
            spec[free[0]] = axis
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))

    return {
        name: jax.tree.map(lambda array, name=name: placed(array, name != CLOCK), part)
        for name, part in state.items()
    }
