"""Makes a stage from maths on one array."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxopt_rules.core.context import Context
from jaxopt_rules.core.draws import Seed
from jaxopt_rules.core.selection import optax_mask, selector
from jaxopt_rules.core.stage import COUNT, Kernel, Maths, Phase, Slot, Stage, Trait
from jaxopt_rules.core.state import RESERVED
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.hyper.argument import Argument, Bounded
from jaxopt_rules.hyper.text import call_text


def rule(
    name: str,
    step: Maths,
    remember: Maths | Sequence[Maths] = (),
    *,
    slots: Mapping[str, Slot] | None = None,
    prepare: Callable[[Any], Mapping[str, Any]] | None = None,
    tallies: Mapping[str, float] | None = None,
    counted: bool = False,
    flags: Mapping[str, Any] | None = None,
    masks: Mapping[str, Any] | None = None,
    accepts: Callable[[tuple[int, ...]], None] | None = None,
    elementwise: bool = False,
    costly: bool = False,
    catch_up: str | None = None,
    evaluate: Callable[[Any, Any, Any], Any] | None = None,
    phase: str = "rule",
    key: Any = None,
    where: Any = None,
    **hypers: Any,
) -> Transform:
    """Make a stage from its maths on one array. The engine supplies everything else.

    Args:
        name: The stage's key in the state.
        step: `(grad, param, memory, h) -> array`: the step to add, given the new memory. In the
            gradient phase it returns a gradient; in the step phase it gets and returns the step.
        remember: `(grad, param, memory, h) -> dict`: the new value of each slot. Any other entry
            is carried to `step` without being stored. Where one slot depends on the new value of
            another, give a list of such functions: each sees what those before it stored.
        slots: The memory kept for each leaf.
        prepare: `h -> dict`: scalar work, done once a step. Its entries join `h`.
        tallies: Scalars to keep, with their first values. `prepare` finds the old value on `h`
            and returns the new one.
        counted: Whether to keep `h.count`: the stage's calls since `reset`, this one included.
        flags: Hashable settings, found on `h`, on which the maths may branch.
        masks: Selectors. Each gives a flag on `h` that says whether it includes this leaf.
        accepts: Called with each leaf's shape, to raise an error for one that the rule cannot take.
        elementwise: A promise that entries meet only through `h`'s reductions. It lets the
            stage run on some of a leaf's rows, or on one device's part of it.
        costly: Branch round the maths while a gate is closed, rather than discard its result.
        catch_up: The decay by which every slot fades when the gradient is zero, if nothing else
            happens then. Lazy rows catch up on it, and so equal the dense run.
        evaluate: `(param, memory, h) -> array`: the weight for `eval_params`. Its `h` holds the
            tallies.
        phase: `"gradient"`, `"rule"` or `"step"`.
        key: A seed or PRNG key for `h.normal()`.
        where: The leaves to touch.
        hypers: Numeric hyper-parameters, found on `h`. Each is non-negative, or is marked with
            `decay`. A rule needs a `learning_rate`.

    Examples:
        >>> def remember(grad, param, memory, h):
        ...     return {"mean": h.momentum.blend(memory["mean"], grad)}
        >>> def step(grad, param, memory, h):
        ...     return -h.learning_rate * jnp.sign(memory["mean"])
        >>> slots = {"mean": jr.Slot("moment")}
        >>> hypers = {"learning_rate": 0.1, "momentum": jr.decay(0.9)}
        >>> jr.rule("signum", step, remember, slots=slots, **hypers)
        signum(learning_rate=0.1, momentum=0.9)
    """
    if phase not in ("gradient", "rule", "step"):
        raise ValueError(f"phase must be 'gradient', 'rule' or 'step', not {phase!r}.")
    if phase == "rule" and "learning_rate" not in hypers:
        raise TypeError(f"The rule {name} needs a learning_rate; step stages share it.")
    if slots and not remember:
        raise TypeError(f"{name} has slots, so it needs a remember function to fill them.")
    moves = (remember,) if callable(remember) else tuple(remember)
    scalars: dict[str, Any] = {tally: float(first) for tally, first in (tallies or {}).items()}
    if counted or key is not None:
        scalars[COUNT] = 0
    _check_names(name, slots or {}, scalars, [*hypers, *scalars, *(flags or {}), *(masks or {})])
    return stage(
        name,
        Phase[phase.upper()],
        hypers,
        kernel=Kernel(
            step,
            moves,
            tuple((slots or {}).items()),
            tuple((flags or {}).items()),
            catch_up,
            costly,
        ),
        masks=tuple((flag, optax_mask(mask)) for flag, mask in (masks or {}).items()),
        traits=Trait.NONE if elementwise else Trait.WHOLE_LEAF,
        accepts=accepts,
        evaluate=evaluate,
        prepare=prepare,
        tallies=tuple(scalars.items()),
        seed=None if key is None else Seed.of(key),
        where=where,
    )


def _check_names(name: str, slots: Mapping[str, Slot], tallies: Any, on_h: list[str]) -> None:
    if name in RESERVED:
        raise ValueError(f"name cannot be {name!r}, which the state already uses.")
    for key, slot in slots.items():
        if not isinstance(slot, Slot):
            raise TypeError(f"slots[{key!r}] must be a Slot, not {slot!r}.")
    for key in [*on_h, *slots]:
        clashes = key in slots and key in tallies
        if clashes or on_h.count(key) > 1 or (key in on_h and hasattr(Context, key)):
            raise ValueError(f"{name} cannot use the name {key!r}, which is already taken.")


def stage(
    name: str,
    phase: Phase,
    hypers: Mapping[str, Any],
    *,
    seed: Seed | None = None,
    where: Any = None,
    traits: Trait = Trait.NONE,
    **parts: Any,
) -> Transform:
    """Any stage, including one whose `run` works on the whole tree."""
    arguments = tuple(Argument.of(key, value) for key, value in hypers.items())
    node = Stage(
        arguments, seed, name, phase, tuple(hypers), where=selector(where), traits=traits, **parts
    )
    shown = {key: v.value if isinstance(v, Bounded) else v for key, v in hypers.items()}
    return Transform.of(node, call_text(name, **shown))
