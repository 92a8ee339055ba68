"""What every public function that builds a stage has in common."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec

from jaxopt_rules.core.transform import Transform, node_of
from jaxopt_rules.hyper.text import call_text

P = ParamSpec("P")

_COMPACT_STATE = 'chain(..., state_dtype="bfloat16")'
_SECOND_RULE = "chain(muon(..., where=matrices), adamw(...)): muon takes matrices only"
_OUR_WAY = {
    **dict.fromkeys(
        ["mu_dtype", "accumulator_dtype", "dtype_momentum", "state_dtype"], _COMPACT_STATE
    ),
    **{
        f"adam_{name}": _SECOND_RULE
        for name in ["b1", "b2", "eps_root", "weight_decay", "learning_rate"]
    },
    "muon_weight_dimension_numbers": "input_axes= and output_axes=, with where=",
    "adaptive": "from_optax(optax.contrib.muon(...))",
    "preconditioning": "from_optax(optax.contrib.muon(...))",
    "step_size": "factor=",
}


def prints_as_call(factory: Callable[P, Transform]) -> Callable[P, Transform]:
    """Make a factory's result print as the call, and point optax's other arguments our way."""
    module = factory.__module__.removeprefix("jaxopt_rules.")
    name = f"{module}.{factory.__name__}" if module.startswith("presets.") else factory.__name__
    not_taken = _OUR_WAY.keys() - inspect.signature(factory).parameters.keys()

    @functools.wraps(factory)
    def build(*args: P.args, **keywords: P.kwargs) -> Transform:
        for key in not_taken & keywords.keys():
            if keywords.pop(key) is not None:
                raise TypeError(f"{name} does not take optax's {key}; write {_OUR_WAY[key]}.")
        return Transform.of(node_of(factory(*args, **keywords)), call_text(name, *args, **keywords))

    return build
