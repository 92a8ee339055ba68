"""The `jr.rule` contract, from a rule writer's side."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rules as jr
from tests.running import assert_close, first_update, scalar_run


def descend(grad, param, memory, h):
    return -h.learning_rate * grad


def test_a_value_is_carried_to_step_without_being_stored():
    def remember(grad, param, memory, h):
        return {"last": grad, "change": grad - memory["last"]}

    tx = jr.rule(
        "own", lambda g, p, m, h: -m["change"], remember, slots={"last": jr.Slot()}, learning_rate=1
    )
    weight, state = scalar_run(tx, 0, [1, 4, 6])
    assert (weight, state["own"]) == (-6, {"last": 6})


def test_count_and_tallies_restart_with_reset():
    def prepare(h):
        return {"rates": h.rates + h.learning_rate}

    tx = jr.rule(
        "own",
        lambda g, p, m, h: g * h.count * h.rates,
        prepare=prepare,
        tallies={"rates": 1},
        counted=True,
        learning_rate=2,
    )
    weight, state = scalar_run(tx, 0, [1, 1])
    assert weight == 1 * 3 + 2 * 5
    assert tx.update(1.0, jr.reset(tx, state))[0] == 3


def test_a_slot_may_have_another_shape():
    def remember(grad, param, memory, h):
        return {"rows": memory["rows"] + grad.sum(1)}

    slots = {"rows": jr.Slot(fill=1.0, shape=lambda shape: shape[:1])}
    tx = jr.rule(
        "own", lambda g, p, m, h: g / m["rows"][:, None], remember, slots=slots, learning_rate=1
    )
    assert_close(first_update(tx, jnp.ones((2, 3))), np.full((2, 3), 0.25))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            {"step": lambda g, p, m, h: g.sum()},
            r"own at 'w': step must give an array of shape \(2,\)",
        ),
        ({"step": lambda g, p, m, h: h.rate * g}, "h has no 'rate'.*learning_rate"),
        ({"step": lambda g, p, m, h: p * g}, r"update\(grads, state, params\)"),
        ({"step": lambda g, p, m, h: h.normal()}, "needs a key"),
        ({"slots": {"m": jr.Slot()}, "remember": lambda *_: {}}, r"no value for the slots \['m'\]"),
        ({"slots": {"m": jr.Slot()}}, "needs a remember"),
        ({"mean": 1.0}, "cannot use the name 'mean'"),
        ({"phase": "late"}, "phase must be"),
    ],
)
def test_a_mistake_is_explained(parts, message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        first_update(
            jr.rule("own", **{"step": descend, "learning_rate": 1, **parts}), {"w": jnp.ones(2)}
        )
