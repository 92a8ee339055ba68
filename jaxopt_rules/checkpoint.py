"""Checked, versioned checkpoints of a chain's state. Orbax, from the `flax` extra, writes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path as FilePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rules.core import packing
from jaxopt_rules.core import state as states
from jaxopt_rules.core.plan import placements
from jaxopt_rules.core.transform import Transform, node_of
from jaxopt_rules.core.trees import Path, quoted
from jaxopt_rules.hyper import clock as clocks

FORMAT = 1
_PREFIX = "jaxopt_rules"


def save(path: str | os.PathLike[str], tx: Transform, state: Any) -> None:
    """Write `state` to the folder `path`, replacing the checkpoint there once this one is whole.

    The weights are not part of it. In a run of several processes, all of them must call this.
    """
    import orbax.checkpoint as ocp

    states.check_stages(state, placements(node_of(tx)))
    if states.clock_of(state)["last"].shape != (len(clocks.READINGS),):
        raise ValueError("The state has a leading axis from pmap or vmap. Save one entry of it.")
    folder = _folder(path)
    if folder.is_file() or (folder.is_dir() and _is_foreign(folder)):
        raise FileExistsError(f"{folder} holds something other than a jaxopt_rules checkpoint.")
    arrays = {key: _raw(array) for key, array in packing.unpacked(state).items()}
    manifest = {
        "format": FORMAT,
        "arrays": [[key, array.shape, str(array.dtype)] for key, array in arrays.items()],
    }
    # Orbax takes no empty array.
    stored = {
        str(index): _portable(array) for index, array in enumerate(arrays.values()) if array.size
    }
    with _manager(folder, max_to_keep=1, cleanup_tmp_directories=True) as manager:
        items = ocp.args.Composite(
            manifest=ocp.args.JsonSave(manifest), arrays=ocp.args.StandardSave(stored)
        )
        manager.save((manager.latest_step() or 0) + 1, args=items)


def restore(path: str | os.PathLike[str], tx: Transform, params: Any) -> states.State:
    """The state saved at `path`, checked against `tx` and placed like `params`, on any mesh."""
    import orbax.checkpoint as ocp

    folder = _folder(path)
    if not folder.exists():
        raise FileNotFoundError(f"There is no checkpoint at {folder}.")
    if folder.is_file() or _is_foreign(folder):
        raise ValueError(f"{folder} is not a jaxopt_rules checkpoint.")
    state = states.init(node_of(tx), params)
    fresh = packing.unpacked(state)
    with _manager(folder, create=False) as manager:
        step = manager.latest_step()
        if step is None:
            raise FileNotFoundError(f"There is no finished checkpoint at {folder}.")

        def load(**item: Any) -> Any:
            return next(iter(manager.restore(step, args=ocp.args.Composite(**item)).values()))

        with _reading(folder):
            manifest = load(manifest=ocp.args.JsonRestore())
            version = int(manifest["format"])
        if version > FORMAT:
            raise ValueError(
                f"The checkpoint at {folder} has format {version}, and this release reads up to "
                f"{FORMAT}. It is from a newer jaxopt_rules: upgrade to open it."
            )
        with _reading(folder):
            saved = {tuple(key): (tuple(shape), dtype) for key, shape, dtype in manifest["arrays"]}
        wanted = {key: _raw(array) for key, array in fresh.items()}
        _check_fit(folder, saved, {key: (a.shape, str(a.dtype)) for key, a in wanted.items()})
        names = {key: str(index) for index, key in enumerate(saved) if wanted[key].size}
        with _reading(folder):
            targets = {name: wanted[key] for key, name in names.items()}
            loaded = load(arrays=ocp.args.StandardRestore(targets))
    restored = {key: _like(fresh[key], loaded[name]) for key, name in names.items()}
    return packing.repacked(state, fresh | restored)


def _folder(path: str | os.PathLike[str]) -> FilePath:
    return FilePath(path).expanduser().absolute()


def _is_foreign(folder: FilePath) -> bool:
    names = [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    return bool(names) and not any(name.startswith(f"{_PREFIX}_") for name in names)


def _manager(folder: FilePath, **options: Any) -> Any:
    import orbax.checkpoint as ocp

    return ocp.CheckpointManager(
        folder,
        options=ocp.CheckpointManagerOptions(
            step_prefix=_PREFIX, enable_async_checkpointing=False, **options
        ),
    )


@contextmanager
def _reading(folder: FilePath) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"The checkpoint at {folder} is damaged or incomplete: {error}") from error


def _is_key(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _raw(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    return jax.random.key_data(array) if _is_key(array) else array


def _portable(array: jax.Array) -> Any:
    """From several processes, Orbax takes no JAX array that is local to one of them."""
    return np.asarray(array) if len(array.devices()) == 1 else array


def _like(fresh: Any, loaded: jax.Array) -> jax.Array:
    if _is_key(jnp.asarray(fresh)):
        return jax.random.wrap_key_data(loaded, impl=jax.random.key_impl(fresh))
    return loaded


def _check_fit(folder: FilePath, saved: dict[Path, Any], wanted: dict[Path, Any]) -> None:
    def worded(entry: Any) -> str:
        return "nothing" if entry is None else f"{entry[1]}{list(entry[0])}"

    differences = [
        f"at {quoted(key)} it has {worded(saved.get(key))} where the chain needs "
        f"{worded(wanted.get(key))}"
        for key in {**saved, **wanted}
        if saved.get(key) != wanted.get(key)
    ]
    has, needs = (sorted({key[0] for key in keys} - {states.CLOCK}) for keys in (saved, wanted))
    if has != needs:
        differences.insert(0, f"it has state for {has} where the chain needs {needs}")
    if differences:
        more = f"; and {len(differences) - 5} more" if len(differences) > 5 else ""
        raise ValueError(
            f"The checkpoint at {folder} does not fit: {'; '.join(differences[:5])}{more}."
        )
