"""A running mean of the weights."""

from typing import Any

import jax

from jaxopt_rules.core.factory import prints_as_call
from jaxopt_rules.core.rule import stage
from jaxopt_rules.core.stage import WEIGHTS, Kernel, Phase, Slot, Trait
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.hyper import argument


@prints_as_call
def average_params(decay: Any, *, where: Any = None) -> Transform:
    """Keep `average <- decay * average + (1 - decay) * new weights`, for `eval_params`.

    The average starts at the first weights. Put this last, since it sees the weights as the stages
    before it leave them. Busbridge et al. 2023, arXiv 2307.13813, scale `decay` to the minibatch
    as `scaled_decay` does.

    Examples:
        >>> tx = jr.chain(jr.sgd(1.0), jr.average_params(0.75))
        >>> update, state = tx.update(4.0, tx.init(0.0), 0.0)
        >>> jr.eval_params(tx, state, 0.0 + update).item()
        -1.0
    """
    return stage(
        "average_params",
        Phase.STEP,
        {"decay": argument.decay(decay)},
        kernel=Kernel(_unchanged, (_remember,), (("average", Slot(fill=WEIGHTS)),)),
        evaluate=_average,
        traits=Trait.ALL_ROWS,
        where=where,
    )


def _remember(step: jax.Array, param: Any, memory: Any, h: Any) -> dict[str, jax.Array]:
    return {"average": h.decay.blend(memory["average"], param + step)}


def _unchanged(step: jax.Array, param: Any, memory: Any, h: Any) -> jax.Array:
    return step


def _average(param: jax.Array, memory: Any, h: Any) -> jax.Array:
    return memory["average"]
