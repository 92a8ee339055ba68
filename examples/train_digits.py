"""Trains a small convolutional network on scikit-learn's digits, through Flax's `TrainState`."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxopt_rules as jr

STEPS = 800
BATCH_SIZE = 64


class Network(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Conv(16, (3, 3))(images))
        x = nn.relu(nn.Conv(32, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


@jax.jit(donate_argnums=0)
def train_step(state, images, labels):
    def loss(params):
        logits = state.apply_fn(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


def main():
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        digits.images[..., None] / 16, digits.target, test_size=0.25, random_state=0
    )
    tx = jr.chain(
        jr.clip_by_global_norm(1.0),
        jr.adamw(
            jr.warmup_cosine(1e-2, warmup=50, total=STEPS), weight_decay=0.1, mask=jr.matrices
        ),
    )
    network, random = Network(), np.random.default_rng(0)
    params = network.init(jax.random.key(0), images[:1])
    state = TrainState.create(apply_fn=network.apply, params=params, tx=tx)

    progress = trange(STEPS, desc="training", unit="step")
    for step in progress:
        batch = random.choice(len(images), BATCH_SIZE, replace=False)
        state, loss = train_step(state, images[batch], labels[batch])
        if step % 50 == 0:
            progress.set_postfix(loss=float(loss), rate=jr.read(tx, state.opt_state).learning_rate)

    predictions = network.apply(state.params, test_images).argmax(-1)
    print(f"test accuracy: {np.mean(predictions == test_labels):.1%}")


if __name__ == "__main__":
    main()
