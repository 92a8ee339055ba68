"""An NNX model whose hidden layer is split over all devices; its optimizer state follows it.

With no accelerator it runs on four host devices.
"""

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType
from sklearn.datasets import load_digits

import jaxopt_rules as jr

jax.config.update("jax_num_cpu_devices", 4)


class Network(nnx.Module):
    def __init__(self, width, rngs):
        def linear(inputs, outputs, sharding):
            return nnx.Linear(
                inputs, outputs, kernel_metadata={"out_sharding": sharding}, rngs=rngs
            )

        self.hidden, self.head = (
            linear(64, width, (None, "model")),
            linear(width, 10, ("model", None)),
        )

    def __call__(self, images):
        return self.head(nnx.relu(self.hidden(images)))


@nnx.jit
def train_step(network, optimizer, images, labels):
    def loss(network):
        return optax.softmax_cross_entropy_with_integer_labels(network(images), labels).mean()

    optimizer.update(network, nnx.grad(loss)(network), samples=len(labels))


def main():
    images, labels = load_digits(return_X_y=True)
    images, devices, random = images / 16, jax.device_count(), np.random.default_rng(0)
    tx = jr.chain(
        jr.clip_by_global_norm(1.0),
        jr.adamw(jr.scaled_rate(1e-2, per=64, power=0.5), b2=jr.half_life(10_000), mask="kernel"),
    )
    with jax.set_mesh(jax.make_mesh((devices,), ("model",), (AxisType.Auto,))):
        network = Network(32 * devices, nnx.Rngs(0))
        optimizer = nnx.Optimizer(network, tx, wrt=nnx.Param)
        for rows in random.integers(len(labels), size=(300, 64)):
            train_step(network, optimizer, images[rows], labels[rows])
            jax.block_until_ready(optimizer.step[...])
        accuracy = np.mean(np.asarray(network(images)).argmax(-1) == labels)
    spec = optimizer.opt_state["adam"]["mean"]["hidden"]["kernel"][...].sharding.spec
    print(f"the hidden layer's state is split as {spec}; accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
