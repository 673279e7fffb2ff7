"""Lay Fashion-MNIST (Xiao et al., 2017) out as train.py expects.

apt install dataset-fashion-mnist
python examples/images/fashion_mnist.py DATA
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from PIL import Image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path)
parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
options = parser.parse_args()


def read(name: str, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((options.source / name).read_bytes())[header:], np.uint8)


for split, prefix in {"train": "train", "val": "t10k"}.items():
    images = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    for number, label in enumerate(read(f"{prefix}-labels-idx1-ubyte.gz", 8)):
        folder = options.output / split / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[number]).save(folder / f"{number}.png")
