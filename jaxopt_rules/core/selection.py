"""The `where=` argument: which leaves a stage or a chain touches."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np

from jaxopt_rules.core.trees import Flat, Path, label, quoted
from jaxopt_rules.hyper.text import argument_text

Shapes = Mapping[Path, jax.ShapeDtypeStruct]


def matrices(path: str, leaf: jax.ShapeDtypeStruct) -> bool:
    """Selects the leaves with two or more axes."""
    return leaf.ndim >= 2


class Selector:
    def __str__(self) -> str:
        return "a mask"

    def select(self, shapes: Shapes, tree: Flat) -> set[Path]:
        raise NotImplementedError

    def check(self, shapes: Shapes) -> None:
        """Refuse what can only be a slip, given the whole tree of weights."""


@dataclass(frozen=True)
class Globs(Selector):
    patterns: tuple[str, ...]

    def __str__(self) -> str:
        return " or ".join(self.patterns) or "nothing"

    def select(self, shapes: Shapes, tree: Flat) -> set[Path]:
        return {path for path in shapes if any(_matches(path, glob) for glob in self.patterns)}

    def check(self, shapes: Shapes) -> None:
        for glob in self.patterns:
            if not any(_matches(path, glob) for path in shapes):
                examples = [label(path) for path in shapes][:8]
                raise ValueError(f"The glob {glob!r} matches no leaf. Paths look like {examples}.")


def _matches(path: Path, glob: str) -> bool:
    text = "/" + label(path)
    return text.endswith("/" + glob) or fnmatchcase(text, "*/" + glob)


@dataclass(frozen=True)
class Predicate(Selector):
    test: Callable[[str, jax.ShapeDtypeStruct], bool]

    def __str__(self) -> str:
        return argument_text(self.test)

    def select(self, shapes: Shapes, tree: Flat) -> set[Path]:
        return {path for path, leaf in shapes.items() if _bool(self.test(label(path), leaf), path)}


@dataclass(frozen=True)
class Mask(Selector):
    """A tree of bools, in which one bool may stand for a subtree."""

    flags: frozenset[tuple[Path, bool]]

    @classmethod
    def of(cls, tree: Any) -> "Mask":
        leaves = Flat(tree).leaves.items()
        return cls(
            frozenset((path, flag is not None and _bool(flag, path)) for path, flag in leaves)
        )

    def select(self, shapes: Shapes, tree: Flat) -> set[Path]:
        flags = dict(self.flags)

        def flag_of(path: Path) -> bool:
            for depth in range(len(path) + 1):
                if path[:depth] in flags:
                    return flags[path[:depth]]
            raise ValueError(f"The tree of bools has no entry for the weight at {quoted(path)}.")

        return set(filter(flag_of, shapes))


@dataclass(frozen=True)
class MaskFunction(Selector):
    """optax's form: a function from the weights, here just their shapes, to a tree of bools."""

    make: Callable[[Any], Any]

    def select(self, shapes: Shapes, tree: Flat) -> set[Path]:
        return Mask.of(self.make(tree.replace(shapes))).select(shapes, tree)


@dataclass(frozen=True)
class Except(Selector):
    """The leaves of `these` that are not among `those`."""

    these: Selector
    those: Selector

    def __str__(self) -> str:
        return f"{self.these} except {self.those}"

    def select(self, shapes: Shapes, tree: Flat) -> set[Path]:
        return self.these.select(shapes, tree) - self.those.select(shapes, tree)

    def check(self, shapes: Shapes) -> None:
        self.these.check(shapes)
        self.those.check(shapes)


EVERY_LEAF = Mask(frozenset({((), True)}))


def first_matches(globs: Iterable[str]) -> list[Selector]:
    """For each glob, the leaves that it matches and no earlier one does."""
    patterns = tuple(globs)
    return [Except(Globs((glob,)), Globs(patterns[:index])) for index, glob in enumerate(patterns)]


def _is_bool(value: Any) -> bool:
    known = isinstance(value, np.generic | np.ndarray | jax.Array)
    known = known and not isinstance(value, jax.core.Tracer)
    return isinstance(value, bool) or (known and value.dtype == bool and not value.shape)


def _bool(value: Any, path: Path) -> bool:
    if not _is_bool(value):
        raise TypeError(
            f"A selection must be True or False for each leaf, but is {value!r} at {quoted(path)}."
        )
    return bool(value)


def _is_function(where: Any) -> bool:
    # An Equinox tree of bools is callable too.
    leaves = jax.tree.leaves(where)
    return callable(where) and not (leaves and all(map(_is_bool, leaves)))


def takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def selector(where: Any) -> Selector | None:
    if where is None or isinstance(where, Selector):
        return where
    if isinstance(where, str):
        return Globs((where,))
    if isinstance(where, list | tuple | set | frozenset) and all(isinstance(g, str) for g in where):
        return Globs(tuple(sorted(where)))
    if not _is_function(where):
        return Mask.of(where)
    if not takes(where, 2):
        raise TypeError(f"A where= predicate must take (path, leaf), which {where!r} does not.")
    return Predicate(where)


def optax_mask(mask: Any) -> Selector | None:
    """A selector, or a function of the weights as optax's `mask=` takes."""
    return MaskFunction(mask) if _is_function(mask) and takes(mask, 1) else selector(mask)
