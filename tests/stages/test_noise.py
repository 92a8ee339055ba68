"""Noise is normal, and depends on the key, the stage, its count and the path alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxopt_rules as jr
from tests.running import assert_close, assert_same, first_update, train

SIZE = 200_000
ZEROS = jnp.zeros((SIZE // 500, 500))
NOISE = jr.gradient_noise(1.0, key=0)


def assert_standard_normal(draws):
    draws = np.ravel(draws).astype(np.float64)
    assert min(stats.kstest(draws, "norm").pvalue, stats.normaltest(draws).pvalue) > 1e-3


def test_draws_are_normal_and_independent():
    grads = {"a": ZEROS, "b": ZEROS}
    first, state = NOISE.update(grads, NOISE.init(grads))
    second, _ = NOISE.update(grads, jr.reset(NOISE, state))
    other_stage = first_update(jr.chain(jr.gradient_noise(0.0, key=0), NOISE), grads)
    other_key = first_update(jr.gradient_noise(1.0, key=1), grads)
    neighbours = [jnp.roll(first["a"], 1, axis) for axis in (0, 1)]
    draws = np.reshape(
        [*jax.tree.leaves((first, second, other_stage, other_key)), *neighbours], (-1, SIZE)
    )
    for draw in draws:
        assert_standard_normal(draw)
    for values in (draws, draws**2):
        assert np.abs(np.corrcoef(values) - np.eye(len(draws))).max() < 4.5 / SIZE**0.5


def test_one_entry_is_normal_over_the_steps():
    draws = jax.lax.scan(
        lambda state, _: NOISE.update(0.0, state)[::-1], NOISE.init(0.0), length=20_000
    )[1]
    assert_standard_normal(draws)
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.03


@pytest.mark.parametrize("key", [np.int64(7), jax.random.key(7), jax.random.PRNGKey(7)], ids=str)
def test_a_draw_ignores_other_leaves_and_the_keys_spelling(key):
    want = first_update(jr.gradient_noise(1.0, 7), {"w": ZEROS[0]})["w"]
    draw = jax.jit(lambda key: first_update(jr.gradient_noise(1.0, key), {"a": 0.0, "w": ZEROS[0]}))
    assert_same(first_update(jr.gradient_noise(1.0, key), {"a": 0.0, "w": ZEROS[0]})["w"], want)
    assert_close(draw(key)["w"], want)


def test_noise_before_a_window_is_new_for_each_micro_batch():
    weight, _ = train(
        jr.chain(NOISE, jr.accumulate(4), jr.sgd(1.0)), ZEROS, jnp.zeros((4, *ZEROS.shape))
    )
    assert_close(weight.std(), 0.5, rtol=0.01)


def test_cntks_noise_ignores_the_rate_and_comes_before_l1():
    tx = jr.presets.cntk.sgd(
        2.0, gaussian_noise_injection_std_dev=[0.5, 0.0], l1_regularization_weight=0.25
    )
    weight, state = train(tx, ZEROS, ZEROS[None], samples=8, epoch_end=True)
    assert_close((weight == 0).mean(), 0.6827, rtol=0.01)
    assert not train(tx, ZEROS, ZEROS[None], state, samples=8)[0].any()
