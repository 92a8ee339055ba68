"""Fine-tunes a GPT-2 from Hugging Face on a text file, in bfloat16, with frozen embeddings.

Interrupt it at any time: the same command carries on from the last checkpoint.
"""

import argparse
import hashlib
import json
import signal
import threading
from functools import partial
from pathlib import Path

import gpt
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file, save_file
from tokenizers import Tokenizer
from tqdm import tqdm

import jaxopt_rules as jr

HUB_NAMES = {
    **{"embed": None, "tokens": "wte.weight", "positions": "wpe.weight", "norm": "ln_f"},
    **{"blocks": "h", "norm_1": "ln_1", "qkv": "attn.c_attn", "out": "attn.c_proj"},
    **{
        "norm_2": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
        "kernel": "weight",
        "scale": "weight",
    },
}


def hub_name(path):
    return ".".join(filter(None, (HUB_NAMES.get(part.key, part.key) for part in path)))


def model_file(model, name):
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


def load_weights(file, config):
    """Takes only the weights, and leaves behind the attention masks that are stored with them."""
    tensors = {name.removeprefix("transformer."): array for name, array in load_file(file).items()}
    shapes = gpt.shapes(
        *(config[key] for key in ("n_embd", "n_layer", "vocab_size", "n_positions"))
    )
    return jax.tree.map_with_path(
        lambda path, _: tensors[hub_name(path)].astype(jnp.bfloat16), shapes, is_leaf=gpt.is_shape
    )


def save_weights(file, params):
    save_file({hub_name(path): leaf for path, leaf in jax.tree.leaves_with_path(params)}, file)


class Run:
    """The files of one run. The state's clock says which file of weights belongs to it."""

    def __init__(self, folder, tx, settings):
        self.folder, self.tx, record = folder, tx, folder / "settings.json"
        folder.mkdir(parents=True, exist_ok=True)
        if not record.exists():
            record.write_text(json.dumps(settings))
        if json.loads(record.read_text()) != settings:
            raise SystemExit(f"{folder} holds a run with other text or settings. Give a new --out.")

    def windows(self, state):
        now = jr.read(self.tx, state)
        return int(now.steps + now.skipped)

    def weights_file(self, state):
        return self.folder / f"weights_{self.windows(state)}.safetensors"

    def save(self, params, state):
        save_weights(self.weights_file(state), params)
        jr.save(self.folder / "state", self.tx, state)
        for stale in set(self.folder.glob("weights_*.safetensors")) - {self.weights_file(state)}:
            stale.unlink()

    def resume(self, params, config):
        try:
            state = jr.restore(self.folder / "state", self.tx, params)
        except FileNotFoundError:
            return params, self.tx.init(params)
        print(f"resuming after step {self.windows(state)}")
        return load_weights(self.weights_file(state), config), state


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--out", type=Path, default=Path("finetuned"), help="the run's folder")
    parser.add_argument("--rate", type=float, default=1e-4, help="the peak learning rate")
    for name, default, meaning in [
        ("steps", 100, "optimizer steps"),
        ("accumulate", 4, "micro-batches in a step"),
        ("batch-size", 2, "sequences in a micro-batch"),
        ("length", 64, "tokens in a sequence"),
        ("save-every", 25, "steps between checkpoints"),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default, help=meaning)
    options = parser.parse_args()
    if (
        min(
            options.steps,
            options.accumulate,
            options.batch_size,
            options.length,
            options.save_every,
        )
        < 1
    ):
        parser.error("every count must be at least 1")
    try:
        return options, options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")


def main():
    options, text = parse_options()
    config = json.loads(Path(model_file(options.model, "config.json")).read_text())
    tokens = np.array(
        Tokenizer.from_file(model_file(options.model, "tokenizer.json")).compile().encode(text).ids
    )
    if options.length > min(config["n_positions"], len(tokens) // 10 - 1):
        raise SystemExit(
            f"--length {options.length} must be within the model's {config['n_positions']} "
            f"positions, and under a tenth of the text's {len(tokens)} tokens."
        )
    training, held_out = np.split(tokens, [len(tokens) - len(tokens) // 10])
    loss = partial(gpt.loss, heads=config["n_head"])
    tx = jr.chain(
        jr.freeze("embed/*"),
        jr.accumulate(options.accumulate),
        jr.skip_nonfinite(),
        jr.clip_by_global_norm(1.0),
        jr.adamw(
            jr.warmup_cosine(options.rate, options.steps // 10, options.steps),
            weight_decay=0.01,
            mask=jr.matrices,
        ),
    )

    def batches(tokens, count, seed):
        starts = np.random.default_rng(seed).integers(
            len(tokens) - options.length, size=(count, options.batch_size, 1)
        )
        return tokens[starts + np.arange(options.length + 1)]

    def held_out_loss(params):
        return np.mean([jax.jit(loss)(params, batch) for batch in batches(held_out, 8, seed=0)])

    @jax.jit(donate_argnums=(0, 1))
    def micro_step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params, samples=batch[:, 1:].size)
        return jr.apply_updates(params, updates), state, value

    settings = {
        key: value for key, value in vars(options).items() if key not in ("out", "save_every")
    }
    run = Run(options.out, tx, settings | {"text": hashlib.sha256(text.encode()).hexdigest()})
    params = load_weights(model_file(options.model, "model.safetensors"), config)
    before = held_out_loss(params)
    params, state = run.resume(params, config)

    # Stopping in mid-step would lose the donated arrays, so an interrupt waits for the step's end.
    interrupted = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupted.set())
    with tqdm(total=options.steps, initial=run.windows(state), unit="step") as progress:
        for step in range(run.windows(state) + 1, options.steps + 1):
            for batch in batches(training, options.accumulate, seed=step):
                params, state, value = micro_step(params, state, batch)
            progress.set_postfix(
                loss=float(value), skipped=jr.read(tx, state).skipped, refresh=False
            )
            progress.update()
            stopping = interrupted.is_set()
            if stopping or step % options.save_every == 0 or step == options.steps:
                run.save(params, state)
            if stopping:
                raise SystemExit(f"Saved after step {step}. Run the same command to carry on.")
    print(f"weights: {run.weights_file(state)}")
    print(f"held-out loss: {before:.3f} -> {held_out_loss(params):.3f}")


if __name__ == "__main__":
    main()
