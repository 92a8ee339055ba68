"""The look that all plots share."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

# Okabe and Ito's palette, which the colour-blind can tell apart. Dashes differ as well.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_DASHES = ["-", "--", "-.", ":"]


def line_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def axes_or_new(axes: Any, rows: int = 1) -> Any:
    if axes is None:
        height = 4 if rows == 1 else 2 * rows
        return plt.subplots(rows, sharex=True, figsize=(7.5, height), layout="constrained")[1]
    if np.size(axes) != rows:
        raise ValueError(f"This plot needs {rows} axes, but was given {np.size(axes)}.")
    return axes if rows == 1 else np.ravel(axes)


def legend_beside(ax: Axes) -> None:
    """Outside the axes, where it hides nothing. Labels are plain text, whatever they hold."""
    lines = [line for line in ax.get_lines() if not str(line.get_label()).startswith("_child")]
    labels = [str(line.get_label()).replace("$", r"\$") for line in lines]
    ax.legend(
        lines, labels, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize="small"
    )


def named(chains: Any) -> dict[str, Any]:
    """One chain, a list of them or a mapping from names, as a mapping from names."""
    if isinstance(chains, Mapping):
        return dict(chains)
    return {repr(tx): tx for tx in ([chains] if hasattr(chains, "update") else chains)}
