"""Muon and SOAP against float64 NumPy."""

import re

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_rules as jr
from tests.running import assert_close, first_update, train


def newton_schulz(matrix):
    x = matrix.astype(np.float64) / np.linalg.norm(matrix.astype(np.float64))
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


SPECTRA = {
    "condition 1e3": np.logspace(0, -3, 64),
    "condition 1e8": np.logspace(0, -8, 64),
    "rank 1": np.eye(64)[0],
    "rank 8": np.arange(64) < 8,
    "one spike": np.r_[1, np.full(63, 3e-4)],
}


@pytest.mark.parametrize("spectrum", SPECTRA.values(), ids=SPECTRA)
def test_the_gram_form_stays_accurate(spectrum):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(side, 64))).Q for side in (256, 64))
    grad = (left * spectrum @ right).astype(np.float32)
    error = -first_update(jr.muon(1.0, eps=0.0), grad) - newton_schulz(grad)
    # A quarter of the spacing of bfloat16, in which Muon is usually run.
    assert np.linalg.norm(error, 2) < 2e-3


@pytest.mark.parametrize(
    ("shape", "inputs", "outputs"), [((3, 3, 2, 5), (0, 1, 2), 3), ((4, 6, 2, 3), 1, (-2, -1))]
)
def test_muon_folds_as_optax_does(shape, inputs, outputs):
    params, grads = jnp.ones(shape), jax.random.normal(jax.random.key(0), (3, *shape))
    numbers = optax.contrib.MuonDimensionNumbers(inputs, outputs)
    theirs = optax.contrib.muon(0.1, muon_weight_dimension_numbers=numbers)
    ours = jr.muon(0.1, input_axes=inputs, output_axes=outputs)
    assert_close(train(ours, params, grads)[0], train(theirs, params, grads)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("rule", "shape"), [(jr.muon, (4,)), (jr.muon, (2, 3, 4)), (jr.soap, (2, 3, 4))]
)
def test_a_leaf_that_does_not_fold_is_named(rule, shape):
    with pytest.raises(ValueError, match=r"'layer/bias'.*not a matrix.*input_axes"):
        rule(0.1).init({"layer": {"bias": jnp.ones(shape)}})


def soap_reference(weight, grads, rotates_left, rate=0.1, b1=0.9, b2=0.8, decay=0.01, every=3):
    """Algorithms 3 and 4 of arXiv 2409.11321, begun from the eigenvectors of the first gradient."""
    mean = square = left = right = q_left = q_right = 0
    for t, grad in enumerate(grads):
        step = 0
        if t:
            mean = b1 * mean + (1 - b1) * grad
            square = b2 * square + (1 - b2) * (q_left.T @ grad @ q_right) ** 2
            rotated = q_left.T @ mean @ q_right / (1 - b1**t)
            step = q_left @ (rotated / (np.sqrt(square / (1 - b2**t)) + 1e-8)) @ q_right.T
        weight = weight - rate * (step + decay * weight)
        left, right = b2 * left + (1 - b2) * grad @ grad.T, b2 * right + (1 - b2) * grad.T @ grad
        if t == 0:
            q_left, q_right = (np.linalg.eigh(side)[1][:, ::-1] for side in (left, right))
        elif (t + 1) % every == 0:
            q_left, q_right = np.linalg.qr(left @ q_left).Q, np.linalg.qr(right @ q_right).Q
        q_left = q_left if rotates_left else np.eye(len(grad))
    return weight


@pytest.mark.parametrize("shape", [(5, 5), (5, 6), (9, 4)])
def test_soap_follows_its_paper(shape, x64):
    grads = np.random.default_rng(0).normal(size=(11, 2, *shape))
    tx = jr.soap(0.1, 0.9, 0.8, precondition_frequency=3, max_side=6, input_axes=1, output_axes=2)
    got, _ = train(tx, jnp.ones((2, *shape)), grads)
    want = [soap_reference(np.ones(shape), grads[:, layer], shape[0] <= 6) for layer in range(2)]
    assert_close(got, np.stack(want), rtol=1e-8, atol=1e-10)


def primitives(jaxpr, depth=0):
    """Each primitive's name, with the number of branches that it lies under."""
    for step in jaxpr.eqns:
        yield step.primitive.name, depth
        is_branch = step.primitive.name == "cond" and "branches_platforms" not in step.params
        for inner in jax.extend.core.jaxprs_in_params(step.params):
            yield from primitives(inner, depth + is_branch)


@pytest.mark.parametrize("rule", [jr.muon, jr.soap])
def test_matrix_work_lies_behind_the_gate(rule):
    tx, weight = jr.chain(jr.accumulate(4), rule(0.1)), jnp.ones((8, 4))
    found = list(primitives(jax.make_jaxpr(tx.update)(weight, tx.init(weight), weight).jaxpr))
    assert min(depth for name, depth in found if name == "dot_general") == 1
    assert all(depth == 2 for name, depth in found if re.match("eigh|qr|geqrf", name))
