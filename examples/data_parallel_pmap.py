"""Data-parallel training with `pmap`, on batches that differ in size from device to device.

With no accelerator it runs on four host devices.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxopt_rules as jr

jax.config.update("jax_num_cpu_devices", 4)

ROOM = 32
tx = jr.chain(
    jr.mean_across("data"),
    jr.skip_nonfinite(),
    jr.sgd(jr.scaled_rate(1.0, per=64), jr.half_life(256), unit_gain=True),
)


@partial(jax.pmap, axis_name="data", donate_argnums=(0, 1))
def train_step(weights, state, images, labels, samples):
    def loss(weights):
        losses = optax.softmax_cross_entropy_with_integer_labels(images @ weights, labels)
        return losses.mean(where=jnp.arange(ROOM) < samples)

    updates, state = tx.update(jax.grad(loss)(weights), state, weights, samples=samples)
    return jr.apply_updates(weights, updates), state


def main():
    images, labels = load_digits(return_X_y=True)
    images, devices, random = images / 16, jax.local_device_count(), np.random.default_rng(0)
    weights, state = jax.pmap(lambda weights: (weights, tx.init(weights)))(
        np.zeros((devices, 64, 10))
    )
    for _ in range(300):
        rows, samples = (
            random.integers(len(labels), size=(devices, ROOM)),
            random.integers(ROOM, size=devices),
        )
        weights, state = jax.block_until_ready(
            train_step(weights, state, images[rows], labels[rows], samples)
        )
    accuracy = np.mean((images @ np.asarray(weights)[0]).argmax(-1) == labels)
    print(f"{jr.read(tx, state).samples[0]} samples on {devices} devices; accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
