"""Prints an object as the call that built it."""

import inspect
from typing import Any

import jax
import numpy as np


def _argument(value: Any) -> str:
    if inspect.isfunction(value):
        return value.__name__
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    if is_array and not isinstance(value, jax.core.Tracer) and isinstance(value.dtype, np.dtype):
        return repr(value.tolist())
    return repr(value)


def call_text(name: str, /, *args: Any, **keywords: Any) -> str:
    named = (f"{key}={_argument(value)}" for key, value in keywords.items())
    return f"{name}({', '.join([*map(_argument, args), *named])})"
