"""Times jaxopt_rules beside optax and torch: `python -m benchmarks --help`."""
