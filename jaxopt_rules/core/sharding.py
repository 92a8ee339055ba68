"""What the engine must know about devices. JAX does all the communicating."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Axes = tuple[str, ...]


def axis_names(name: str, value: Any) -> Axes:
    names = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not names or not all(isinstance(axis, str) for axis in names):
        raise TypeError(f"{name} must be an axis name or a tuple of them, not {value!r}.")
    return names


def varying_axes(array: Any) -> Axes:
    """The `shard_map` axes along which devices hold different values. `pmap` reports none."""
    return tuple(sorted(jax.typeof(array).manual_axis_type.varying))


def mesh_of(array: Any) -> AbstractMesh:
    return jax.typeof(array).sharding.mesh


def may_be_split(array: Any) -> bool:
    """Whether the compiler may have spread `array` over a mesh."""
    mesh = mesh_of(array)
    return any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))


def full_like(weight: Any, fill: Any, dtype: Any) -> jax.Array:
    """An array of `fill` that lives where `weight` does."""
    filled = jnp.full_like(weight, fill, dtype)
    if isinstance(weight, jax.core.Tracer):
        # On an Auto mesh only a dependence on the weight tells the compiler its sharding.
        return jnp.where(False, weight.astype(dtype), filled)
    return filled


def full_beside(weight: Any, shape: tuple[int, ...], fill: Any, dtype: Any) -> jax.Array:
    """An array of `fill`, split like `weight` if it is shaped like it but for axes of length 1."""
    if shape == weight.shape:
        return full_like(weight, fill, dtype)
    lengths = list(zip(shape, weight.shape, strict=False))
    is_summary = len(shape) == weight.ndim and all(own in (1, whole) for own, whole in lengths)
    if is_summary and isinstance(weight, jax.Array):
        axes = [axis for axis, (own, whole) in enumerate(lengths) if own != whole]
        return full_like(weight.sum(axes, keepdims=True), fill, dtype)
    return replicate_beside([weight], jnp.full(shape, fill, dtype))


def replicate_beside(weights: list[Any], tree: Any) -> Any:
    """Put `tree` on the weights' mesh, where `update` will return it, so that one trace serves."""
    for weight in weights:
        is_placed = isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer)
        if is_placed and isinstance(weight.sharding, NamedSharding):
            replicated = NamedSharding(weight.sharding.mesh, PartitionSpec())
            return jax.jit(_unchanged, out_shardings=replicated)(tree)
    return tree


def _unchanged(tree: Any) -> Any:
    return tree


def explicit_mesh(tree: Any) -> AbstractMesh | None:
    return next((mesh for mesh in map(mesh_of, jax.tree.leaves(tree)) if mesh.explicit_axes), None)


def on_auto_axes(function: Callable[..., Any], results_like: Any, *arguments: Any) -> Any:
    """Call `function` with Explicit mesh axes left to the compiler, which refuses no operation."""
    mesh = explicit_mesh(arguments)
    if mesh is None:
        return function(*arguments)
    specs = jax.tree.map(lambda array: jax.typeof(array).sharding.spec, results_like)
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)
    with jax.sharding.use_abstract_mesh(mesh):
        return automatic(*arguments)
