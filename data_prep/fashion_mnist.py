"""Fashion-MNIST, by Zalando Research, as captioned images. Usage: fashion_mnist.py FOLDER_OF_IDX_FILES OUT"""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ("T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")

source, out = map(Path, sys.argv[1:])
for split, prefix in (("train", "train"), ("test", "t10k")):
    pixels = np.frombuffer(gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())[16:], np.uint8)
    labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
    (out / split).mkdir(parents=True)
    with (out / f"{split}.jsonl").open("x", encoding="utf-8") as listing:
        for number, (picture, label) in enumerate(zip(pixels.reshape(-1, 28, 28), labels, strict=True)):
            Image.fromarray(picture).save(out / (name := f"{split}/{number}.png"))
            print(json.dumps({"image": name, "text": f"A photo of: {NAMES[label]}"}), file=listing)
