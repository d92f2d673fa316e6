"""Checks the GPU's pipeline on a trained ResNet-50 and real photographs.

    pip install flax huggingface_hub safetensors scikit-image
    python -m benchmarks.pretrained_resnet [--weights model.safetensors]

Fails if the rewritten bf16 logits are over 1.5 times as far from the f32 model's as the stock ones,
or if the pipeline `mixed` changes one of the f32 model's classes.
"""

import argparse
import re
import sys
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import skimage.data
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import stablehlo_passes as shp
from benchmarks.aliases import Variables
from benchmarks.models.resnet import ResNet

REPOSITORY = "timm/resnet50.a1_in1k"
PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "clock", "coffee", "coins", "moon", "rocket")
SIZE, MEAN, STD = 224, np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
MAX_ERROR_RATIO = 1.5


def flax_variables(tensors: Mapping[str, np.ndarray]) -> Variables:
    """Renames and transposes timm's tensors."""
    variables = {}
    for name, tensor in tensors.items():
        name = re.sub(r"(layer\d)\.", r"\1_", name)
        name = name.replace("downsample.0", "shortcut_conv").replace("downsample.1", "shortcut_bn")
        *path, kind = name.split(".")
        if kind.startswith("running_"):
            variables["batch_stats", *path, kind.removeprefix("running_")] = tensor
        elif kind == "weight" and tensor.ndim > 1:
            variables["params", *path, "kernel"] = np.moveaxis(tensor, (1, 0), (-2, -1))
        elif kind != "num_batches_tracked":
            variables["params", *path, "scale" if kind == "weight" else kind] = tensor
    return jax.device_put(unflatten_dict(variables))


def photograph(name: str) -> jax.Array:
    """The central square, normalized as in training."""
    image = getattr(skimage.data, name)().astype(np.float32) / 255
    image = np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3))
    side = min(image.shape[:2])
    top, left = ((size - side) // 2 for size in image.shape[:2])
    square = image[top : top + side, left : left + side]
    return (jax.image.resize(square, (SIZE, SIZE, 3), "cubic") - MEAN) / STD


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", help=f"a local copy of {REPOSITORY}'s model.safetensors")
    path = parser.parse_args().weights or hf_hub_download(REPOSITORY, "model.safetensors")
    variables = flax_variables(load_file(path))
    images = jnp.stack([photograph(name) for name in PHOTOGRAPHS])

    with jax.default_matmul_precision("highest"):
        reference = np.asarray(jax.jit(ResNet(dtype=jnp.float32).apply)(variables, images))
    print("classes in f32:", dict(zip(PHOTOGRAPHS, reference.argmax(1).tolist(), strict=True)))

    apply = ResNet(dtype=jnp.bfloat16).apply
    options = {"target": "cuda", "require": ["fold-into-weights", "space-to-depth"]}
    variants = {
        "jax.jit": jax.jit(apply)(variables, images),
        "shp.optimize": shp.optimize(apply, **options)(variables, images),
        "shp.freeze": shp.freeze(apply, variables, **options)(images),
    }
    in_f32, options["pipeline"] = ResNet(dtype=jnp.float32).apply, "mixed"
    variants["f32, mixed"] = shp.freeze(in_f32, variables, **options)(images)
    errors = {}
    for name, logits in variants.items():
        logits = np.asarray(logits, np.float32)
        errors[name] = np.linalg.norm(logits - reference) / np.linalg.norm(reference)
        agreeing = np.sum(logits.argmax(1) == reference.argmax(1))
        print(
            f"{name:13} error {errors[name]:.5f}, {errors[name] / errors['jax.jit']:.2f}x stock; "
            f"same class for {agreeing} of {len(images)} ({jax.default_backend()})"
        )
    is_close = all(error <= MAX_ERROR_RATIO * errors["jax.jit"] for error in errors.values())
    keeps_classes = np.array_equal(variants["f32, mixed"].argmax(1), reference.argmax(1))
    return int(not (is_close and keeps_classes))


if __name__ == "__main__":
    sys.exit(main())
