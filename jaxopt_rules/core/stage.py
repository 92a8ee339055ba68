"""What a stage and a chain are made of. Both are pytrees whose leaves are their arguments."""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import jax

from jaxopt_rules.core.selection import Selector

Maths = Callable[[jax.Array, Any, Mapping[str, jax.Array], Any], Any]


def _static(**default: Any) -> Any:
    return field(metadata={"static": True}, **default)


class Phase(enum.IntEnum):
    GRADIENT = 0
    RULE = 1
    STEP = 2


class Trait(enum.Flag):
    NONE = 0
    GATE = enum.auto()
    ACROSS_DEVICES = enum.auto()
    FREEZES = enum.auto()
    MEASURES_NORM = enum.auto()
    NEEDS_RULE = enum.auto()
    NEEDS_RATE = enum.auto()
    NEEDS_SAMPLES = enum.auto()


@dataclass(frozen=True)
class Slot:
    """One array of memory that a stage keeps for each leaf.

    Args:
        kind: `"moment"` for a fading sum of gradients, `"square"` for a fading measure of their
            size, `"total"` for a sum of squares that never fades, `"exact"` for anything else.
        fill: The first value, or the name of the hyper-parameter that holds it.
        shape: A function from the leaf's shape to the slot's, or to `None` for no slot on that
            leaf. By default a slot is shaped like its leaf.
    """

    kind: Literal["moment", "square", "total", "exact"] = "exact"
    fill: float | str = 0.0
    shape: Callable[[tuple[int, ...]], tuple[int, ...] | None] | None = None

    def __post_init__(self) -> None:
        if self.kind not in ("moment", "square", "total", "exact"):
            raise ValueError(f"kind must be moment, square, total or exact, not {self.kind!r}.")


@dataclass(frozen=True)
class Kernel:
    """The part of a stage that runs on each array."""

    step: Maths | None = None
    remember: tuple[Maths, ...] = ()
    slots: tuple[tuple[str, Slot], ...] = ()
    flags: tuple[tuple[str, Any], ...] = ()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stage:
    """`run`, where given, is called with the stage's `Turn` in place of the usual routine."""

    arguments: tuple[Any, ...]
    seed: Any
    name: str = _static()
    phase: Phase | None = _static()
    argument_names: tuple[str, ...] = _static(default=())
    kernel: Kernel = _static(default=Kernel())
    prepare: Callable[[Any], Mapping[str, Any]] | None = _static(default=None)
    tallies: tuple[tuple[str, Any], ...] = _static(default=())
    run: Callable[[Any], None] | None = _static(default=None)
    traits: Trait = _static(default=Trait.NONE)
    where: Selector | None = _static(default=None)
    foreign: Any = _static(default=None)

    def named_arguments(self) -> dict[str, Any]:
        return dict(zip(self.argument_names, self.arguments, strict=True))

    def flag(self, name: str) -> Any:
        return dict(self.kernel.flags)[name]


@dataclass(frozen=True)
class Options:
    """What a chain says of the leaves it wins. `None` leaves the choice to the chain round it."""

    samples: int | None = None
    sharded_over: tuple[str, ...] | None = None
    summed: bool | None = None
    rests_at_zero_rate: bool | None = None

    def updated(self, inner: "Options") -> "Options":
        given = {option.name: getattr(inner, option.name) for option in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chain:
    members: tuple["Node", ...]
    where: Selector | None = _static(default=None)
    options: Options = _static(default=Options())


Node = Stage | Chain


def nodes(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Chain):
        for member in node.members:
            yield from nodes(member)


def stages(node: Node) -> list[Stage]:
    return [inner for inner in nodes(node) if isinstance(inner, Stage)]


def rules(node: Node) -> list[Stage]:
    return [stage for stage in stages(node) if stage.phase is Phase.RULE]
