"""Row gradients for embedding tables, from a loss that knows nothing of them.

The loss is traced, then run again with a zero added to the result of each lookup in a table. The
gradient of those zeros is the gradient of the rows, and no table-sized one is ever built.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxopt_rules.core.rows import Rows
from jaxopt_rules.core.selection import selector
from jaxopt_rules.core.trees import Flat, Path, as_arrays, quoted


@dataclass(frozen=True)
class _Table:
    """A table in the traced loss, with the dtypes that it has been cast to since."""

    path: Path
    array: jax.Array
    casts: tuple[Any, ...] = ()


# Given a table's path, the indices that were looked up and their rows, returns the rows to use.
OnLookup = Callable[[Path, jax.Array, jax.Array], jax.Array]


def value_and_row_grad(
    loss: Callable[..., Any], tables: Any, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.value_and_grad(loss)`, but with `Rows` as the gradient of each of the `tables`.

    `tables` is anything that `where=` takes. The loss may only look up whole rows of them, as
    embedding layers do; any other use, such as an output layer tied to the table, is an error.

    Examples:
        >>> def loss(params, ids):
        ...     return params["table"][ids].sum()
        >>> params = {"table": jnp.ones((1000, 2))}
        >>> _, grads = jr.value_and_row_grad(loss, "table")(params, jnp.array([7]))
        >>> grads["table"].indices.tolist(), grads["table"].rows.tolist()
        ([7], [[1.0, 1.0]])
    """
    chosen = selector(tables)
    if chosen is None:
        raise TypeError("tables must say which leaves are tables, but is None.")

    def value_and_grad(params: Any, *args: Any, **keywords: Any) -> Any:
        weights = Flat(as_arrays(params))
        shapes = {p: jax.ShapeDtypeStruct(w.shape, w.dtype) for p, w in weights.arrays.items()}
        chosen.check(shapes)
        sparse = {path: weights.leaves[path] for path in chosen.select(shapes, weights)}
        dense = {path: weight for path, weight in weights.arrays.items() if path not in sparse}
        traced, output = jax.make_jaxpr(lambda p: loss(p, *args, **keywords), return_shape=True)(
            weights.replace({})
        )

        def run(dense: Any, zeros: Sequence[jax.Array] | None) -> Any:
            lookups: list[Any] = []

            def on_lookup(path: Path, indices: jax.Array, rows: jax.Array) -> jax.Array:
                lookups.append({path: Rows(indices, rows)})
                return rows if zeros is None else rows + zeros[len(lookups) - 1]

            inputs = [_Table(p, sparse[p]) if p in sparse else dense[p] for p in weights.arrays]
            results = _evaluate(traced, inputs, on_lookup)
            result = jax.tree.unflatten(jax.tree.structure(output), map(_not_a_table, results))
            return result[0] if has_aux else result, (result, lookups)

        found = jax.eval_shape(lambda: run(dense, None))[1][1]
        zeros = [jnp.zeros_like(rows.rows) for lookup in found for rows in lookup.values()]
        gradient = jax.grad(run, argnums=(0, 1), has_aux=True)
        (grads, row_grads), (result, lookups) = gradient(dense, zeros)
        for path, table in sparse.items():
            own = [
                (at[path].indices, g)
                for at, g in zip(lookups, row_grads, strict=True)
                if path in at
            ]
            nothing = jnp.zeros(0, jnp.int32), table[:0]
            grads[path] = Rows(*map(jnp.concatenate, zip(nothing, *own, strict=True)))
        return result, weights.replace(grads)

    return value_and_grad


def _evaluate(traced: ClosedJaxpr, inputs: Sequence[Any], on_lookup: OnLookup) -> list[Any]:
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *inputs], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for step in jaxpr.eqns:
        operands = list(map(read, step.invars))
        if any(isinstance(operand, _Table) for operand in operands):
            results = _use_table(step, operands, on_lookup)
        else:
            results = _bind(step, operands)
        values.update(zip(step.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _bind(step: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    with step.ctx.manager:
        result = step.primitive.bind(*operands, **step.primitive.get_bind_params(step.params))
    return result if step.primitive.multiple_results else [result]


def _use_table(step: JaxprEqn, operands: list[Any], on_lookup: OnLookup) -> list[Any]:
    name, table = step.primitive.name, next(o for o in operands if isinstance(o, _Table))
    if name == "jit":
        return _evaluate(step.params["jaxpr"], operands, on_lookup)
    if name == "convert_element_type":
        return [replace(table, casts=(*table.casts, step.params["new_dtype"]))]
    if name != "gather" or table is not operands[0] or not _takes_whole_rows(step, table):
        _refuse(table, name)
    # Offset axes last, which makes the result a list of rows.
    (taken,), offsets = (
        _bind(step, [table.array, operands[1]]),
        step.params["dimension_numbers"].offset_dims,
    )
    last = range(-len(offsets), 0)
    moved, indices = jnp.moveaxis(taken, offsets, last), operands[1][..., 0].ravel()
    if step.params["mode"] == lax.GatherScatterMode.CLIP:
        indices = indices.clip(0, len(table.array) - 1)
    rows = on_lookup(table.path, indices, moved.reshape(indices.size, *table.array.shape[1:]))
    for dtype in table.casts:
        rows = rows.astype(dtype)
    return [jnp.moveaxis(rows.reshape(moved.shape), last, offsets)]


def _takes_whole_rows(step: JaxprEqn, table: _Table) -> bool:
    numbers, sizes = step.params["dimension_numbers"], tuple(step.params["slice_sizes"])
    by_first_axis = tuple(numbers.start_index_map[:1]) == (0,) and not numbers.operand_batching_dims
    return by_first_axis and sizes == (1, *table.array.shape[1:])


def _not_a_table(value: Any) -> Any:
    return _refuse(value, "return") if isinstance(value, _Table) else value


def _refuse(table: _Table, use: str) -> NoReturn:
    raise ValueError(
        f"The loss uses the table at {quoted(table.path)} in a {use!r}, not just to look up whole "
        "rows, so its gradient is not row-sparse. Leave it out of tables, or move the lookup out "
        "of any scan, remat or custom derivative."
    )
