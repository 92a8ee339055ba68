"""Learns word vectors from Python's language reference, touching only each batch's rows."""

import pydoc_data.topics
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from tqdm import trange

import jaxopt_rules as jr

STEPS, BATCH_SIZE, NEGATIVES, WINDOW = 3000, 256, 4, 3


class SkipGram(nn.Module):
    words: int

    @nn.compact
    def __call__(self, centres, contexts):
        """The loss. Each centre's first context is a true neighbour, and the others are random."""
        vectors = nn.Embed(self.words, 32, name="centre")(centres)
        scores = jnp.einsum(
            "bd,bkd->bk", vectors, nn.Embed(self.words, 32, name="context")(contexts)
        )
        return -nn.log_sigmoid(scores.at[:, 1:].multiply(-1)).sum(-1).mean()


def main():
    text = " ".join(pydoc_data.topics.topics.values()).lower()
    words, ids = np.unique(re.findall("[a-z]+", text), return_inverse=True)
    model, random = SkipGram(len(words)), np.random.default_rng(0)
    tx = jr.chain(jr.clip_by_global_norm(1.0), jr.adam(1e-2), lazy="embedding")

    def batch():
        places = random.integers(len(ids), size=(BATCH_SIZE, 2 + NEGATIVES))
        offsets = random.choice([-1, 1], BATCH_SIZE) * random.integers(1, WINDOW + 1, BATCH_SIZE)
        places[:, 1] = (places[:, 0] + offsets) % len(ids)
        return ids[places[:, 0]], ids[places[:, 1:]]

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params, state, *batch):
        loss, grads = jr.value_and_row_grad(model.apply, "embedding")(params, *batch)
        updates, state = tx.update(grads, state, params)
        return jr.apply_updates(params, updates), state, loss

    params = model.init(jax.random.key(0), *batch())
    state, losses = tx.init(params), []
    for _ in trange(STEPS, desc="training", unit="step"):
        params, state, loss = train_step(params, state, *batch())
        losses.append(loss)

    vectors = np.asarray(params["params"]["centre"]["embedding"])
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for word in ("integer", "raised", "loop"):
        nearest = np.argsort(-vectors @ vectors[np.searchsorted(words, word)])[1:6]
        print(f"near {word}: {', '.join(words[nearest])}")
    print(f"loss: {losses[0]:.2f} -> {np.mean(losses[-100:]):.2f}")


if __name__ == "__main__":
    main()
