"""Refuses a chain whose stages cannot mean what their writer meant."""

import itertools
from collections.abc import Iterator

from jaxopt_rules.core.stage import Chain, Node, Phase, Stage, Trait, nodes, rules, stages

_WHOLE_CHAIN = Trait.GATE | Trait.ACROSS_DEVICES


def check_order(chain: Chain) -> None:
    _check_phases(chain)
    _check_whole_chain_stages(chain)
    for member in chain.members:
        if rules(chain) and isinstance(member, Chain) and not rules(member):
            _check_no_storage_options(member)
    sizes = {node.options.samples for node in nodes(chain) if isinstance(node, Chain)} - {None}
    if len(sizes) > 1:
        raise ValueError(f"samples must be the same throughout a chain, but is each of {sizes}.")


def _check_no_storage_options(chain: Chain) -> None:
    for options in (node.options for node in nodes(chain) if isinstance(node, Chain)):
        if options.state_dtype or options.pack or options.lazy:
            raise ValueError("state_dtype, pack and lazy belong on a chain that holds the rule.")


def _outline(chain: Chain) -> Iterator[Stage]:
    """The chain's stages, with each branch stood for by its first rule."""
    for member in chain.members:
        yield from rules(member)[:1] or stages(member)


def _check_phases(chain: Chain) -> None:
    reached, latest = Phase.GRADIENT, ""
    for stage in _outline(chain):
        # A bare optax stage is a gradient stage before the rule and a step stage after it.
        either = Phase.GRADIENT if reached is Phase.GRADIENT else Phase.STEP
        phase = either if stage.phase is None else stage.phase
        if phase < reached:
            raise ValueError(
                f"{stage.name} must come before {latest}. The order of a chain is gradient stages, "
                f"rules, then step stages; {stage.name} is in the {phase.name.lower()} phase."
            )
        if phase > reached:
            reached, latest = phase, stage.name


def _check_whole_chain_stages(chain: Chain) -> None:
    governing = [stage for stage in stages(chain) if stage.traits & _WHOLE_CHAIN]
    for earlier, later in itertools.pairwise(governing):
        if Trait.ACROSS_DEVICES in later.traits and Trait.GATE in earlier.traits:
            raise ValueError(
                f"{later.name} must come before {earlier.name}, or devices would disagree on it."
            )
    branches = [member for member in chain.members if rules(member)]
    narrowed: list[Node] = branches if len(branches) > 1 else []
    if chain.where is not None:
        narrowed = [chain]
    for stage in (stage for node in narrowed for stage in stages(node)):
        if stage.traits & _WHOLE_CHAIN:
            raise ValueError(
                f"{stage.name} governs the whole chain, so it cannot be under a where= or in one "
                "of several branches. Move it to the outermost chain."
            )


def check_complete(node: Node) -> None:
    """Refuse what is fine as part of a chain but cannot run by itself."""
    if rules(node):
        return
    for stage in stages(node):
        if Trait.NEEDS_RULE in stage.traits:
            raise ValueError(
                f"{stage.name} cannot govern what is outside its chain, and this chain has no "
                f"rule. Write chain({stage.name}(...), from_optax(optimizer)) to give it one."
            )
