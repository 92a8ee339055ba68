"""See what a chain does. It needs the `plot` extra. Plots take Matplotlib axes and return them."""

from jaxopt_rules.explore import surfaces
from jaxopt_rules.explore.hypers import gradient_weights, rates
from jaxopt_rules.explore.recorder import Recorder
from jaxopt_rules.explore.surfaces import Surface
from jaxopt_rules.explore.sweeps import Sweep, heat_map, sweep
from jaxopt_rules.explore.trajectories import animate, paths

__all__ = [
    "Recorder",
    "Surface",
    "Sweep",
    "animate",
    "gradient_weights",
    "heat_map",
    "paths",
    "rates",
    "surfaces",
    "sweep",
]
