"""A whole training step of the transformer: forward, backward and update."""

import jax
import jax.numpy as jnp
import optax

from benchmarks import measure
from benchmarks.recipes import everyday

HEADS = 8


def _dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def _norm(layer, x):
    return jax.nn.standardize(x) * layer["scale"] + layer["bias"]


def _loss(params, tokens):
    x = params["embed"]["tokens"][tokens] + params["embed"]["positions"][: tokens.shape[1]]
    for block in params["blocks"].values():
        mixed = _dense(block["qkv"], _norm(block["norm_1"], x)).reshape(
            *tokens.shape, 3 * HEADS, -1
        )
        attended = jax.nn.dot_product_attention(*jnp.split(mixed, 3, axis=2), is_causal=True)
        x += _dense(block["out"], attended.reshape(x.shape))
        x += _dense(block["down"], jax.nn.gelu(_dense(block["up"], _norm(block["norm_2"], x))))
    logits = _norm(params["norm"], x) @ params["embed"]["tokens"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def whole_step(library, params, sequences):
    tx = everyday(library)
    update = measure.update_step(library, tx)
    tokens = jax.random.randint(jax.random.key(0), (sequences, 32), 0, 8192)

    def step(carry, tokens):
        return update(carry, jax.grad(_loss)(carry[0], tokens))

    return measure.compiled(step, (params, tx.init(params)), tokens)
