"""What the recorded runs leave out: the repaired bugs, the flat state and bad input."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rules as jr
from jaxopt_rules.presets import cntk, djl, juice, nd4j, singa
from tests.running import assert_close, assert_same, first_update, scalar_run, step, train

ONES = {"a": 1.0, "b": 1.0}


def test_cntk_rests_at_a_zero_rate_while_its_clocks_run():
    options = {"l1_regularization_weight": 0.1, "gaussian_noise_injection_std_dev": 0.1}
    tx = cntk.adam([0.1, 0.0, 0.1], 0.9, epoch_size=4, **options)
    before = train(tx, 1.0, jnp.ones(1), samples=4)
    weight, state = step(tx, *before, 1.0, samples=4)
    assert_same((weight, state["cntk_adam"]), (before[0], before[1]["cntk_adam"]))
    assert (jr.read(tx, state).applied, jr.read(tx, state).samples) == (False, 8)
    assert step(tx, weight, state, 1.0, samples=4)[0] != weight


def test_a_new_cntk_rate_keeps_its_own_reference_size():
    tx = cntk.sgd(cntk.learning_parameter_schedule(1.0, minibatch_size=1))
    _, state = scalar_run(tx, 0, [1] * 3, samples=4)
    rate = cntk.learning_parameter_schedule([1.0, 9.0], minibatch_size=8, epoch_size=4)
    assert cntk.sgd(rate.starting_at(jr.read(tx, state))).update(1.0, state, samples=4)[0] == -1 / 8


def test_use_mean_gradient_makes_a_per_sample_rate_one_per_minibatch():
    tx = cntk.sgd(cntk.learning_parameter_schedule_per_sample(0.5), use_mean_gradient=True)
    assert first_update(tx, 8.0, samples=4) == -1


def test_the_universal_learner_gets_the_pipeline():
    options = {
        "l1_regularization_weight": 0.01,
        "l2_regularization_weight": 0.1,
        "gradient_clipping_threshold_per_sample": 0.5,
    }
    own = cntk.universal(lambda grad, param, memory, h: -h.learning_rate * grad, 0.1, **options)
    assert_close(first_update(own, 9.0, 1.0, samples=4), -0.1 / 4 * (2 + 0.4) - 0.1 * 0.01)


def test_zero_momentum_overwrites_the_buffer():
    assert scalar_run(singa.SGD(1.0, jr.piecewise([0.5, 0.0, 0.5], [1, 2])), 0, [8, 2, 0])[0] == -11


def test_mxnets_nesterov_decays_by_the_old_weight():
    _, state = scalar_run(jr.presets.mxnet.nag_mom_update(0.5, 0.5, wd=0.25), 2, [1])
    assert state["sgd"]["velocity"] == 0.5 * (1 + 0.25 * 2)


@pytest.mark.parametrize("rule", [singa.SGD, singa.Nesterov, singa.AdaGrad, singa.RMSProp])
def test_every_singa_rule_reads_the_shared_penalty_and_decay_mult(rule):
    grads, specs = {"a": 0.0, "b": 0.0}, {"b": {"decay_mult": 3.0, "lr_mult": 2.0}}
    got = first_update(
        rule(0.1, regularizer={"coefficient": 1e-4}, param_specs=specs, front_end="cpp"),
        grads,
        ONES,
    )
    want = {
        key: first_update(rule(rate, front_end="cpp"), grad)
        for key, rate, grad in [("a", 0.1, 1e-4), ("b", 0.2, 3e-4)]
    }
    assert_close(got, want, atol=0)


def test_singas_constraint_only_shrinks():
    got = first_update(
        singa.SGD(1.0, constraint={"threshold": 2.0}), [jnp.array([3.0, 4.0]), 0.5, 0.0]
    )
    assert_close(got, [np.array([-1.2, -1.6]), -0.5, 0])


def test_nd4j_schedules_see_the_iteration_and_the_epoch():
    tx = nd4j.Nesterovs(lambda iteration, epoch: iteration + 10.0 * epoch, momentum=0.0)
    assert scalar_run(tx, 0, [1, 1, 1], epoch_end=np.array([False, True, False]))[0] == -(
        0 + 1 + 12
    )


@pytest.mark.parametrize(
    ("order", "want"), [("c", [1, 2, 3, 4, 5, 6, 7]), ("f", [1, 4, 2, 5, 3, 6, 7])]
)
def test_nd4js_flat_state(order, want):
    tx, grads = nd4j.Nesterovs(1.0), [jnp.arange(1.0, 7).reshape(2, 3), 7.0]
    _, state = tx.update(grads, tx.init(grads))
    assert (-nd4j.get_state_view(state, order)).tolist() == [want]
    assert_same(
        nd4j.set_state_view(tx.init(grads), [[-v for v in want]], order)["sgd"], state["sgd"]
    )
    for view in (np.ones((1, 6)), np.ones((7, 1))):
        with pytest.raises(ValueError, match="row vector of length 7"):
            nd4j.set_state_view(state, view, order)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cntk.sgd([]), "lr must list values"),
        (lambda: cntk.sgd([(0, 0.1), (1, 0.2)]), "Only the last count in lr"),
        (lambda: cntk.sgd(0.1, l1_regularization_weight=-1), "l1_regularization_weight must be in"),
        (lambda: cntk.sgd(0.1, momentum=0.9), "momentum"),
        (lambda: cntk.rmsprop(0.1, 0.9, 0.9, 0.5, 10, 1), r"inc must be in \(1, inf\)"),
        (lambda: djl.Sgd(), "learningRateTracker"),
        (lambda: singa.SGD(0.1, regularizer={"weight": 1}), "'coefficient'"),
        (
            lambda: singa.SGD(0.1, param_specs={"typo": {"lr_mult": 2}}).init(ONES),
            "'typo' matches no",
        ),
        (lambda: juice.Momentum(lr_policy="Poly"), "lr_policy must be"),
        (lambda: juice.Momentum(weight_decay=0.1), "never applies"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
