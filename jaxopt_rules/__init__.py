"""Fast, composable optimizers for JAX."""

import importlib
from typing import Any

from jaxopt_rules import presets
from jaxopt_rules.checkpoint import restore, save
from jaxopt_rules.core.apply import apply_gradients, apply_updates
from jaxopt_rules.core.chain import chain, from_optax
from jaxopt_rules.core.numerics import safe_divide, safe_sqrt
from jaxopt_rules.core.rows import Rows
from jaxopt_rules.core.rule import rule
from jaxopt_rules.core.selection import matrices
from jaxopt_rules.core.stage import Slot
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.evaluation import eval_params
from jaxopt_rules.hyper.argument import decay
from jaxopt_rules.hyper.scaling import half_life, scaled_decay, scaled_rate, time_constant
from jaxopt_rules.hyper.schedules import piecewise, schedule, warmup_cosine, warmup_stable_decay
from jaxopt_rules.report import describe, read
from jaxopt_rules.restart import reset
from jaxopt_rules.row_gradients import value_and_row_grad
from jaxopt_rules.rules.adadelta import adadelta
from jaxopt_rules.rules.adafactor import adafactor
from jaxopt_rules.rules.adagrad import adagrad, fsadagrad
from jaxopt_rules.rules.adam import adam, adamax, adamw
from jaxopt_rules.rules.ademamix import ademamix
from jaxopt_rules.rules.lion import lion
from jaxopt_rules.rules.muon import muon
from jaxopt_rules.rules.rmsprop import rmsprop, rprop_rmsprop
from jaxopt_rules.rules.schedule_free import schedule_free_adamw
from jaxopt_rules.rules.sgd import sgd
from jaxopt_rules.rules.soap import soap
from jaxopt_rules.rules.trust import lamb, lars
from jaxopt_rules.stages.averaging import average_params
from jaxopt_rules.stages.clipping import clip, clip_by_global_norm, clip_by_leaf_norm, scale
from jaxopt_rules.stages.devices import mean_across
from jaxopt_rules.stages.gates import accumulate, skip_nonfinite
from jaxopt_rules.stages.leaves import freeze, rate_multiplier
from jaxopt_rules.stages.noise import gradient_noise, parameter_noise
from jaxopt_rules.stages.regularisation import l1, l2, weight_decay
from jaxopt_rules.zero import shard_state

__all__ = [
    "Rows",
    "Slot",
    "Transform",
    "accumulate",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "ademamix",
    "apply_gradients",
    "apply_updates",
    "average_params",
    "chain",
    "clip",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "decay",
    "describe",
    "eval_params",
    "freeze",
    "from_optax",
    "fsadagrad",
    "gradient_noise",
    "half_life",
    "l1",
    "l2",
    "lamb",
    "lars",
    "lion",
    "matrices",
    "mean_across",
    "muon",
    "parameter_noise",
    "piecewise",
    "presets",
    "rate_multiplier",
    "read",
    "reset",
    "restore",
    "rmsprop",
    "rprop_rmsprop",
    "rule",
    "safe_divide",
    "safe_sqrt",
    "save",
    "scale",
    "scaled_decay",
    "scaled_rate",
    "schedule",
    "schedule_free_adamw",
    "sgd",
    "shard_state",
    "skip_nonfinite",
    "soap",
    "time_constant",
    "value_and_row_grad",
    "warmup_cosine",
    "warmup_stable_decay",
    "weight_decay",
]


def __getattr__(name: str) -> Any:
    """`explore` is imported on first use, since it needs Matplotlib."""
    if name == "explore":
        return importlib.import_module("jaxopt_rules.explore")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
