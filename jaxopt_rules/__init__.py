"""Fast, composable optimizers for JAX."""

from jaxopt_rules import presets
from jaxopt_rules.checkpoint import restore, save
from jaxopt_rules.core.apply import apply_gradients, apply_updates
from jaxopt_rules.core.chain import chain, from_optax
from jaxopt_rules.core.numerics import safe_divide, safe_sqrt
from jaxopt_rules.core.rule import rule
from jaxopt_rules.core.selection import matrices
from jaxopt_rules.core.stage import Slot
from jaxopt_rules.core.transform import Transform
from jaxopt_rules.hyper.argument import decay
from jaxopt_rules.hyper.scaling import half_life, scaled_decay, scaled_rate, time_constant
from jaxopt_rules.hyper.schedules import piecewise, schedule, warmup_cosine, warmup_stable_decay
from jaxopt_rules.report import describe, read
from jaxopt_rules.restart import reset
from jaxopt_rules.rules.adadelta import adadelta
from jaxopt_rules.rules.adagrad import adagrad, fsadagrad
from jaxopt_rules.rules.adam import adam, adamax, adamw
from jaxopt_rules.rules.rmsprop import rmsprop, rprop_rmsprop
from jaxopt_rules.rules.sgd import sgd
from jaxopt_rules.stages.clipping import clip, clip_by_global_norm, clip_by_leaf_norm, scale
from jaxopt_rules.stages.devices import mean_across
from jaxopt_rules.stages.gates import accumulate, skip_nonfinite
from jaxopt_rules.stages.leaves import freeze, rate_multiplier
from jaxopt_rules.stages.noise import gradient_noise, parameter_noise
from jaxopt_rules.stages.regularisation import l1, l2, weight_decay

__all__ = [
    "Slot",
    "Transform",
    "accumulate",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "apply_gradients",
    "apply_updates",
    "chain",
    "clip",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "decay",
    "describe",
    "freeze",
    "from_optax",
    "fsadagrad",
    "gradient_noise",
    "half_life",
    "l1",
    "l2",
    "matrices",
    "mean_across",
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
    "sgd",
    "skip_nonfinite",
    "time_constant",
    "warmup_cosine",
    "warmup_stable_decay",
    "weight_decay",
]
