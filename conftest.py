"""Gives the tests four host devices, and the docstring examples their imports."""

import jax
import jax.numpy as jnp
import pytest

import jaxopt_rules as jr

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jr=jr)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
