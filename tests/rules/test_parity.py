"""Step by step against optax, and against torch where its rule is the same."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_rules as jr
from tests.catalogue import FACTORIES, weights
from tests.running import assert_close, at, step, train

STEPS = 12
FALLING = optax.linear_schedule(0.1, 0.01, 8)
MASK = {"w": True, "b": False, "c": True}


def by_rank(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


SHARED = [
    ("sgd", (0.1,), {}),
    ("sgd", (FALLING, 0.9), {}),
    ("sgd", (FALLING, 0.9, True), {}),
    ("adam", (0.1,), {}),
    ("adam", (FALLING, 0.8, 0.9, 1e-3, 1e-2), {"nesterov": True}),
    ("adamw", (0.1,), {}),
    ("adamw", (FALLING,), {"weight_decay": 0.3, "mask": by_rank, "nesterov": True}),
    ("adamax", (0.1,), {}),
    ("adamax", (FALLING, 0.5, 0.8, 0.1), {}),
    ("adagrad", (0.1,), {}),
    ("adagrad", (FALLING, 0.0, 0.1), {}),
    ("adadelta", (1.0,), {}),
    ("adadelta", (FALLING, 0.5, 0.1, 0.2, MASK), {}),
    ("adadelta", (1.0, 0.0), {}),
    ("rmsprop", (0.1,), {}),
    ("rmsprop", (FALLING, 0.8, 0.1, 0.5, False, True, 0.9, True, True), {}),
    ("rmsprop", (FALLING,), {"centered": True, "momentum": 0.5}),
    ("rmsprop", (0.1,), {"bias_correction": True}),
    ("lion", (0.1,), {}),
    ("lion", (FALLING, 0.9, 0.0), {"weight_decay": 0.5, "mask": MASK}),
    ("lamb", (0.1,), {}),
    ("lamb", (FALLING, 0.8, 0.9, 0.1, 0.1, 0.3, MASK), {}),
    ("lars", (0.1,), {}),
    ("lars", (FALLING, 0.2, MASK, 0.1, 0.1, by_rank, 0.5, True), {}),
    ("adafactor", (), {}),
    ("adafactor", (FALLING, 2), {}),
    (
        "adafactor",
        (0.1, 2, 0.5, -2, False, None, 0.9),
        {"weight_decay_rate": 0.1, "weight_decay_mask": MASK},
    ),
    ("adafactor", (0.1, 2), {"factored": False, "eps": 0.1, "clipping_threshold": 0.5}),
    ("ademamix", (0.1,), {}),
    ("ademamix", (FALLING, 0.5, 0.9, 0.95, FALLING), {"weight_decay": 0.1, "mask": MASK}),
    ("schedule_free_adamw", (0.1,), {}),
    ("schedule_free_adamw", (0.1, 4, 0.8, 0.9, 0.1, 0.2, 1.0), {}),
    ("schedule_free_adamw", (FALLING,), {}),
    ("muon", (0.1,), {}),
    (
        "muon",
        (FALLING, (2.0, -1.5, 0.5), 7, 0.8, 0.1, 0.2),
        {"nesterov": False, "consistent_rms": 0.2},
    ),
    ("clip", (0.5,), {}),
    ("clip_by_global_norm", (0.5,), {}),
    ("clip_by_global_norm", (50.0,), {}),
    ("scale", (0.5,), {}),
]


def theirs(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name, None)


def history(tx, params, grads):
    def one(carry, grads):
        carry = step(tx, *carry, grads, optax.apply_updates)
        return carry, carry[0]

    return jax.lax.scan(one, (params, tx.init(params)), grads)[1]


def test_every_shared_name_is_compared():
    assert {name for name in FACTORIES if theirs(name)} - {"freeze"} == {case[0] for case in SHARED}


@pytest.mark.parametrize(("name", "args", "options"), SHARED, ids=[case[0] for case in SHARED])
def test_optax(name, args, options, x64):
    params, grads = weights(dtype=float), weights(1, float, (STEPS,))
    if name == "muon":
        params, grads = ({"tall": tree["w"], "wide": tree["w"].mT} for tree in (params, grads))
    elif name == "adafactor":
        params["c"], grads["c"] = params["w"].reshape(2, 8, 2), grads["w"].reshape(-1, 2, 8, 2)
    # optax keeps some of its scalars in float32 whatever the weights are.
    got, want = (
        history(make(*args, **options), params, grads) for make in (getattr(jr, name), theirs(name))
    )
    assert_close(got, want, rtol=1e-6, atol=1e-6)


def test_the_everyday_recipe_in_float32():
    def recipe(library):
        return library.chain(library.clip_by_global_norm(1.0), library.adamw(FALLING, b2=0.99))

    params, grads = weights() | {"big": jnp.ones((300, 300))}, weights(1, steps=(STEPS,))
    grads["big"] = jax.random.normal(jax.random.key(0), (STEPS, 300, 300))
    assert_close(history(recipe(jr), params, grads), history(recipe(optax), params, grads))


def test_schedule_free_evaluates_at_optaxs_average():
    params, grads = weights(), weights(1, steps=(STEPS,))
    ours, other = (
        jr.schedule_free_adamw(0.1, b2=0.9),
        optax.contrib.schedule_free_adamw(0.1, b2=0.9),
    )
    (p, state), (q, other_state) = (train(tx, params, grads) for tx in (ours, other))
    assert_close(
        jr.eval_params(ours, state, p), optax.contrib.schedule_free_eval_params(other_state, q)
    )


TORCH = {
    "SGD": (
        jr.chain(jr.l2(0.1), jr.sgd(0.1, 0.9, True)),
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    ),
    "AdamW": (jr.adamw(0.1, weight_decay=0.01), {}),
    "Adamax": (jr.adamax(0.1), {}),
    "Adagrad": (jr.adagrad(0.1, 0.0, 0.0), {"eps": 0}),
    "Adadelta": (jr.adadelta(0.1), {}),
    "RMSprop": (
        jr.rmsprop(0.1, 0.99, eps_in_sqrt=False, centered=True, momentum=0.5),
        {"centered": True, "momentum": 0.5},
    ),
}


@pytest.mark.parametrize("name", TORCH)
def test_torch(name, x64):
    torch = pytest.importorskip("torch")
    tx, options = TORCH[name]
    params, grads = weights(dtype=float)["w"], weights(1, float, (STEPS,))["w"]
    weight = torch.nn.Parameter(torch.tensor(np.array(params)))
    optimizer, ours = (
        getattr(torch.optim, name)([weight], lr=0.1, **options),
        history(tx, params, grads),
    )
    for index in range(STEPS):
        weight.grad = torch.tensor(np.array(grads[index]))
        optimizer.step()
        assert_close(at(ours, index), weight.detach().numpy(), rtol=1e-10, atol=1e-12)
