"""Times Keras's MobileNetV2 on four images. To use trained weights, pass `imagenet`."""

import sys
import timeit

import keras
import numpy as np


def load_model(weights: str | None = None) -> keras.Model:
    keras.utils.set_random_seed(0)
    return keras.applications.MobileNetV2(weights=weights, classifier_activation=None)


def load_images() -> np.ndarray:
    """Photographs if scikit-image is installed, and otherwise noise."""
    try:
        from skimage import data, transform
    except ImportError:
        return np.random.default_rng(0).uniform(-1, 1, (4, 224, 224, 3))
    photographs = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    return np.stack([2 * transform.resize(each, (224, 224)) - 1 for each in photographs])


if __name__ == "__main__":
    model, images = load_model(*sys.argv[1:]), load_images()
    print("classes:", model.predict(images, verbose=0).argmax(-1))
    seconds = timeit.repeat(lambda: model.predict(images, verbose=0), number=1, repeat=15)
    print(f"median: {np.median(seconds) * 1e3:.0f} ms")
