"""Compiling and timing a step, with the peers taking turns."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

ROUNDS = 9
# A step under a millisecond is at the mercy of thread wake-ups, and needs more tries.
ROUNDS_IF_BRIEF = 45
ROUND_SECONDS = 0.03
# Short compilations are repeated, and the best is kept.
COMPILE_SECONDS = 2.0


@dataclass
class Runner:
    """`step` takes one step, and returns arrays that are ready when it is over."""

    step: Callable
    compile_s: float | None = None
    temp_bytes: int | None = None
    state_bytes: int | None = None


def tree_bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def looped(step, carry, *constants):
    """A function that feeds `step` its own results."""

    def run():
        nonlocal carry
        carry = step(carry, *constants)
        return carry

    return run


def compiled(step, carry, *constants):
    """A runner for `jit(step)(carry, *constants)`, with the carry donated."""
    carry, times = jax.tree.map(jnp.copy, carry), []
    while len(times) < 3 and sum(times) < COMPILE_SECONDS:
        jax.clear_caches()
        gc.collect()
        start = time.perf_counter()
        program = jax.jit(step, donate_argnums=0).lower(carry, *constants).compile()
        times.append(time.perf_counter() - start)
    temp_bytes = program.memory_analysis().temp_size_in_bytes
    return Runner(looped(program, carry, *constants), min(times), temp_bytes)


def update_step(library, tx, **keywords):
    def step(carry, grads):
        params, state = carry
        updates, state = tx.update(grads, state, params, **keywords)
        return library.apply_updates(params, updates), state

    return step


def optimizer(library, tx, params, grads, **keywords):
    state = tx.init(params)
    runner = compiled(update_step(library, tx, **keywords), (params, state), grads)
    runner.state_bytes = tree_bytes(state)
    return runner


def _seconds(step, calls):
    start = time.perf_counter()
    for _ in range(calls):
        result = step()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def race(runners, period=1):
    """Each runner's figures. Its time is the best of the rounds, each of whole `period`s."""
    calls = {}
    for name, runner in runners.items():
        _seconds(runner.step, 2 * period)
        calls[name] = period * math.ceil(ROUND_SECONDS / _seconds(runner.step, period) / period)
    times = {name: [] for name in runners}
    rounds = ROUNDS_IF_BRIEF if max(calls.values()) > ROUND_SECONDS / 1e-3 else ROUNDS
    while len(times[name]) < rounds and (len(times[name]) < 3 or sum(times[name]) < 2):
        for name, runner in runners.items():
            times[name].append(_seconds(runner.step, calls[name]))
    return {
        name: {
            "ms": 1e3 * min(times[name]),
            "compile_s": runner.compile_s,
            "temp_bytes": runner.temp_bytes,
            "state_bytes": runner.state_bytes,
        }
        for name, runner in runners.items()
    }
