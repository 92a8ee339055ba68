"""The optimizers of other systems, under those systems' own names and defaults."""

from jaxopt_rules.presets import cntk, djl, juice, mxnet, nd4j, singa

__all__ = ["cntk", "djl", "juice", "mxnet", "nd4j", "singa"]
