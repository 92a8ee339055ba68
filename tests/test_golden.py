"""Replays runs of the source systems. `golden/README.md` describes the files."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rules as jr
from jaxopt_rules.presets import cntk

FOLDER = Path(os.environ.get("GOLDEN_CASES") or Path(__file__).parent / "golden")
CASES = sorted(FOLDER.glob("*.json"))


def argument(value):
    """A value of `config` as the presets take it."""
    match value:
        case {"time_constant": values}:
            return cntk.momentum_as_time_constant_schedule(values, value.get("epoch_size"))
        case {"schedule": values}:
            sizes = value.get("minibatch_size"), value.get("epoch_size")
            return cntk.learning_parameter_schedule(values, *sizes)
        case {"per_step": values} | {"by_count": values}:
            return jr.piecewise(values, range(1, len(values)))
    return value


def build(case, config):
    return getattr(getattr(jr.presets, case["system"]), case["rule"])(**config)


def gradients(step, dtype):
    grads = {name: jnp.array(values, dtype) for name, values in step["grads"].items()}
    for name, rows in (step.get("rows") or {}).items():
        grads[name] = jr.Rows(rows, grads[name][np.array(rows, int)])
    return grads


def test_there_are_cases():
    assert CASES


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_recorded_run(path, tmp_path):
    case = json.loads(path.read_text())
    with jax.enable_x64(case["dtype"] == "float64"):
        replay(case, tmp_path)


def replay(case, folder):
    config = {key: argument(value) for key, value in case["config"].items()}
    tx = build(case, config)
    params = {name: jnp.array(values, case["dtype"]) for name, values in case["params0"].items()}
    state = tx.init(params)
    for index, step in enumerate(case["steps"]):
        match step.get("event"):
            case {"type": "reset_learning_rate", "lr": written}:
                rate = argument(written if isinstance(written, dict) else {"schedule": written})
                config["lr"] = rate.starting_at(jr.read(tx, state))
                tx = build(case, config)
            case {"type": "reset_smoothed_gradients"}:
                state = jr.reset(tx, state)
            case {"type": "checkpoint_restore"}:
                jr.save(folder, tx, state)
                tx = build(case, config)
                state = jr.restore(folder, tx, params)
            case unknown:
                assert unknown is None

        keywords = {"samples": step.get("samples"), "epoch_end": step.get("sweep_end", False)}
        updates, state = tx.update(gradients(step, case["dtype"]), state, params, **keywords)
        params = jr.apply_updates(params, updates)

        if "updated" in step:
            assert jr.read(tx, state).applied == step["updated"], f"step {index}"
        for name, want in step["params"].items():
            assert params[name].dtype == case["dtype"]
            error = np.abs(np.asarray(params[name], np.float64) - want).max()
            assert error <= case["tol"] * np.abs(want).max(), f"step {index}, {name}"
