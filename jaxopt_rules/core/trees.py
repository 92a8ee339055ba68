"""Pytrees as mappings from paths, so that a dict, a `FrozenDict` and an NNX state all line up."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, keystr

from jaxopt_rules.core.rows import Rows

Path = tuple[str, ...]

_WRAPPED = (GetAttrKey("value"),)


def label(path: Path) -> str:
    return "/".join(path)


def quoted(path: Path) -> str:
    return repr(label(path)) if path else "the root"


@contextmanager
def blaming(stage: str, path: Path) -> Iterator[None]:
    """Name the stage and the weight in an error from a rule, which knows neither."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) in (ValueError, TypeError):
            error.args = (f"{stage} at {quoted(path)}: {error}",)
        raise


def is_leaf(node: Any) -> bool:
    return node is None or isinstance(node, Rows)


def as_arrays(tree: Any) -> Any:
    """Python and NumPy numbers as JAX arrays."""
    ready = jax.Array | jax.ShapeDtypeStruct
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, ready) else jnp.asarray(leaf), tree)


class Flat:
    """The leaves of a tree by path, `None` included.

    A wrapper such as Flax's `Variable` or `Partitioned` adds nothing to a path: hosts give `init`
    wrapped leaves and `update` bare ones.
    """

    def __init__(self, tree: Any) -> None:
        keyed, self.treedef = jax.tree.flatten_with_path(tree, is_leaf=is_leaf)
        self._wrappers = {keys[:-1] for keys, _ in keyed if keys[-1:] == _WRAPPED}
        if self._wrappers:
            below = Counter(keys[:depth] for keys, _ in keyed for depth in range(len(keys)))
            self._wrappers = {keys for keys in self._wrappers if below[keys] == 1}
        self.leaves: dict[Path, Any] = {self._path(keys): leaf for keys, leaf in keyed}

    def _path(self, keys: tuple[Any, ...]) -> Path:
        if self._wrappers and keys[:-1] in self._wrappers:
            keys = keys[:-1]
        return tuple(keystr((key,), simple=True) for key in keys)

    @property
    def arrays(self) -> dict[Path, Any]:
        return {path: leaf for path, leaf in self.leaves.items() if leaf is not None}

    def is_none_at(self, path: Path) -> bool:
        """Whether `path`, or a subtree that would hold it, is `None`."""
        return any(self.leaves.get(path[:depth], True) is None for depth in range(len(path) + 1))

    def replace(self, values: Mapping[Path, Any]) -> Any:
        """The same tree with `values` in place of the leaves at their paths."""
        return jax.tree.unflatten(self.treedef, [values.get(*item) for item in self.leaves.items()])

    def holding(self, values: Mapping[Path, Any]) -> Any:
        """A tree like this one that holds `values`, and `None` elsewhere.

        A wrapper describes its leaf's axes, so it is kept only round a value of the same shape.
        """

        def unwrap_if_unlike(keys: tuple[Any, ...], node: Any) -> Any:
            if keys not in self._wrappers:
                return node
            path = self._path(keys + _WRAPPED)
            value = values.get(path)
            return node if value is not None and value.shape == self.leaves[path].shape else value

        return jax.tree_util.tree_map_with_path(
            unwrap_if_unlike,
            self.replace({path: values.get(path) for path in self.leaves}),
            is_leaf=lambda keys, _: keys in self._wrappers,
            is_leaf_takes_path=True,
        )


def align(weights: Flat, others: Flat, what: str) -> dict[Path, Any]:
    """The leaf of `others` for each weight, or `None`. Anything that would broadcast is refused."""
    arrays = weights.arrays
    for path in others.arrays.keys() - arrays.keys():
        raise ValueError(f"There is {what} at {quoted(path)}, but no weight.")
    aligned = {}
    for path, weight in arrays.items():
        other = aligned[path] = others.leaves.get(path)
        if other is None:
            if not others.is_none_at(path):
                raise ValueError(
                    f"The weight at {quoted(path)} lacks {what}; None stands for none."
                )
        elif isinstance(other, Rows):
            if not other.fits(weight.shape):
                raise ValueError(
                    f"The weight at {quoted(path)} has shape {weight.shape}, "
                    f"but {what} with rows of shape {other.row_shape}."
                )
        elif other.shape != weight.shape:
            raise ValueError(
                f"The weight at {quoted(path)} has shape {weight.shape}, "
                f"but {what} of shape {other.shape}."
            )
    return aligned


def owner_of(state_path: Path, weights: Container[Path]) -> Path | None:
    """The weight that an array of state belongs to: slots are trees like the weights."""
    endings = (state_path[start:] for start in range(1, len(state_path) + 1))
    return next((ending for ending in endings if ending in weights), None)
