"""What a stage and a chain are made of. Both are pytrees whose leaves are their arguments."""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import jax

from jaxopt_rules.core.selection import Selector

Maths = Callable[[jax.Array, Any, Mapping[str, jax.Array], Any], Any]


COUNT = "count"
# As a slot's `fill`: start as a copy of the weight.
WEIGHTS = "weights"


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
    ALL_ROWS = enum.auto()
    WHOLE_LEAF = enum.auto()
    NEEDS_RULE = enum.auto()
    NEEDS_RATE = enum.auto()
    NEEDS_SAMPLES = enum.auto()


@dataclass(frozen=True)
class Slot:
    """One array of memory that a stage keeps for each leaf.

    Args:
        kind: `"moment"` for a fading sum of gradients, `"square"` for a fading measure of their
            size, `"total"` for a sum of squares that never fades, `"exact"` for anything else.
        fill: The first value, the name of the hyper-parameter that holds it, or `"weights"`.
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
    catch_up: str | None = None
    costly: bool = False


@dataclass(frozen=True)
class Stage:
    """`run`, where given, is called with the stage's `Turn` in place of the usual routine."""

    arguments: tuple[Any, ...]
    seed: Any
    name: str
    phase: Phase | None
    argument_names: tuple[str, ...] = ()
    kernel: Kernel = Kernel()
    prepare: Callable[[Any], Mapping[str, Any]] | None = None
    tallies: tuple[tuple[str, Any], ...] = ()
    run: Callable[[Any], None] | None = None
    traits: Trait = Trait.NONE
    where: Selector | None = None
    masks: tuple[tuple[str, Selector | None], ...] = ()
    evaluate: Callable[[jax.Array, Any, Any], jax.Array] | None = None
    accepts: Callable[[tuple[int, ...]], None] | None = None
    foreign: Any = None

    def named_arguments(self) -> dict[str, Any]:
        return dict(zip(self.argument_names, self.arguments, strict=True))

    def flag(self, name: str) -> Any:
        return dict(self.kernel.flags)[name]


@dataclass(frozen=True)
class Options:
    """What a chain says of the leaves it wins. `None` leaves the choice to the chain round it."""

    samples: int | None = None
    sharded_over: tuple[str, ...] | None = None
    state_dtype: str | None = None
    pack: bool | None = None
    lazy: Selector | None = None
    # Presets alone set the rest: gradients are sums, a zero rate changes nothing, and step stages
    # reach the absent rows of a lazy leaf.
    summed: bool | None = None
    rests_at_zero_rate: bool | None = None
    dense_steps: bool | None = None

    def updated(self, inner: "Options") -> "Options":
        given = {option.name: getattr(inner, option.name) for option in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class Chain:
    members: tuple["Node", ...]
    where: Selector | None = None
    options: Options = Options()


def _split_fields(cls: Any, *children: str) -> tuple[Sequence[str], Sequence[str]]:
    return children, [field.name for field in fields(cls) if field.name not in children]


Node = Stage | Chain
jax.tree_util.register_dataclass(Stage, *_split_fields(Stage, "arguments", "seed"))
jax.tree_util.register_dataclass(Chain, *_split_fields(Chain, "members"))


def nodes(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Chain):
        for member in node.members:
            yield from nodes(member)


def stages(node: Node) -> list[Stage]:
    return [inner for inner in nodes(node) if isinstance(inner, Stage)]


def rules(node: Node) -> list[Stage]:
    return [stage for stage in stages(node) if stage.phase is Phase.RULE]
