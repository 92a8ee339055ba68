"""A sweep of 64 rates, 100 steps each, from a cold start: compiling is part of the time."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_rules as jr
from benchmarks import measure, trees

RATES, STEPS = np.geomspace(1e-4, 1, 64), 100


def _loss(params):
    x = inputs = jnp.sin(jnp.arange(32 * 64.0)).reshape(32, 64)
    for name in ("first", "second", "head"):
        x = jnp.tanh(x @ params[name]["kernel"] + params[name]["bias"])
    return jnp.mean((x - inputs[:, :10]) ** 2)


def _optax_run(rate, params):
    tx = optax.adam(rate)
    update = measure.update_step(optax, tx)
    carry = jax.lax.fori_loop(
        0, STEPS, lambda _, c: update(c, jax.grad(_loss)(c[0])), (params, tx.init(params))
    )
    return _loss(carry[0])


def in_a_loop(params):
    return [jax.jit(_optax_run, static_argnums=0)(rate, params) for rate in RATES.tolist()]


def under_vmap(params):
    return jax.jit(jax.vmap(_optax_run, (0, None)))(RATES, params)


def _ours(params):
    return jr.explore.sweep(jr.adam, {"learning_rate": RATES}, _loss, params, STEPS).losses


def against(peer):
    params, times = trees.filled(trees.mlp(), 0), {"ours": [], "optax": []}
    for _ in range(2):
        for name, run in {"ours": _ours, "optax": peer}.items():
            jax.clear_caches()
            start = time.perf_counter()
            jax.block_until_ready(run(params))
            times[name].append(time.perf_counter() - start)
    return {name: {"ms": 1e3 * min(seconds)} for name, seconds in times.items()}
