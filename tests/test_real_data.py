"""The promises, kept on scikit-learn's digits and against its Lasso."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_diabetes, load_digits
from sklearn.linear_model import Lasso

import jaxopt_rules as jr
from tests.running import assert_close, step

DIGITS = load_digits()
IMAGES, LABELS = jnp.asarray(DIGITS.data / 16), jnp.asarray(DIGITS.target)


def loss(params, rows):
    hidden = jnp.tanh(IMAGES[rows].astype(params[0].dtype) @ params[0])
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ params[1], LABELS[rows]).mean()


def final_loss(tx, samples, size, dtype=jnp.float32):
    random = np.random.default_rng(0)
    params = [jnp.asarray(random.normal(size=shape) / 8, dtype) for shape in [(64, 32), (32, 10)]]
    batches = random.integers(len(LABELS), size=samples).reshape(-1, size)

    def one(carry, rows):
        return step(
            tx, *carry, jax.grad(loss)(carry[0], rows), optax.apply_updates, samples=size
        ), None

    params, _ = jax.lax.scan(one, (params, tx.init(params)), batches)[0]
    return float(loss(optax.tree.cast(params, jnp.float32), ...))


def test_a_scaled_recipe_reaches_the_same_loss_at_any_batch_size():
    tx = jr.sgd(jr.scaled_rate(0.1, per=256), jr.scaled_decay(0.9, per=256), unit_gain=True)
    losses = [final_loss(tx, 2**16, size) for size in (8, 16, 32, 64, 128, 256)]
    assert max(losses) < 1.02 * min(losses) < 0.5
    fixed = [final_loss(jr.sgd(0.01, 0.9), 2**16, size) for size in (8, 256)]
    assert max(fixed) > 5 * min(fixed)


def test_bfloat16_trains_where_optax_stalls():
    want = final_loss(jr.adam(5e-5), 2**18, 64)
    assert_close(final_loss(jr.adam(5e-5), 2**18, 64, jnp.bfloat16), want, rtol=0.02)
    assert final_loss(optax.adam(5e-5), 2**18, 64, jnp.bfloat16) > 2 * want


def test_sgd_and_l1_find_the_lasso_solution():
    x, y = load_diabetes(return_X_y=True)
    x, y = x / x.std(0), (y - y.mean()) / y.std()
    want = Lasso(alpha=0.05, fit_intercept=False, tol=1e-12).fit(x, y).coef_
    tx, grad = (
        jr.chain(jr.sgd(0.2), jr.l1(0.05)),
        jax.grad(lambda w: jnp.mean((x @ w - y) ** 2) / 2),
    )
    start = jnp.ones(10)
    got, _ = jax.lax.fori_loop(
        0, 2000, lambda _, c: step(tx, *c, grad(c[0])), (start, tx.init(start))
    )
    assert_close(got, want, atol=1e-5)
    assert np.array_equal(got == 0, want == 0)
    assert 0 < (want == 0).sum() < 10
