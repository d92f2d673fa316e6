"""The perplexity of transformers' pretrained GPT-2 on Python's manual, under the pipeline `mixed`.

    pip install flax optax "transformers==4.57.*"
    python -m benchmarks.mixed_perplexity [--passages 32] [--length 256]

Fails if `mixed` moves it by 0.5% or more.
"""

import argparse
import sys
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel

import stablehlo_passes as shp
from benchmarks.aliases import Function, Tree

REPOSITORY = "openai-community/gpt2"
TOLERANCE = 0.005


def losses_of(model: FlaxGPT2LMHeadModel) -> Function:
    def losses(params: Tree, tokens: jax.Array) -> jax.Array:
        logits = model(tokens[None], params=params).logits[0].astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:])

    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=REPOSITORY, help=f"a local copy of {REPOSITORY}")
    parser.add_argument("--passages", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--length", type=int, default=256, help="default: %(default)s")
    options = parser.parse_args()

    model = FlaxGPT2LMHeadModel.from_pretrained(options.model)
    in_bf16 = FlaxGPT2LMHeadModel(model.config, dtype=jnp.bfloat16, _do_init=False)
    text = " ".join(" ".join(topics.values()).split())
    stream = np.array(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    starts = np.linspace(0, len(stream) - options.length, options.passages, dtype=int)

    variants = {"f32": jax.jit(losses_of(model)), "its own bf16": jax.jit(losses_of(in_bf16))}
    for pipeline in ("mixed", "mixed{f32-residuals}"):
        variants[pipeline] = shp.optimize(
            losses_of(model), pipeline=pipeline, target="cuda", fallback=False
        )
    losses, changes = {}, {}
    print(f"{'':21} perplexity   change  RMS error of a token's loss")
    for name, function in variants.items():
        passages = (stream[start : start + options.length] for start in starts)
        losses[name] = np.concatenate([function(model.params, tokens) for tokens in passages])
        errors = losses[name] - losses["f32"]
        changes[name] = np.expm1(errors.mean())
        print(
            f"{name:21} {np.exp(losses[name].mean()):10.3f}  {changes[name]:+7.2%}  "
            f"{np.sqrt(np.mean(errors**2)):.3f}",
            flush=True,
        )
    return int(not abs(changes["mixed"]) < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
