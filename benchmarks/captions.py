"""How often a model's greedy caption is the listed one, for its own image and for another's."""

import argparse
import json
import random
from pathlib import Path

import llm

BATCH = 250


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("listing", type=Path, help="JSON lines with `image` and `text`")
    parser.add_argument("--limit", type=int, default=2000)
    args = parser.parse_args()
    records = list(map(json.loads, args.listing.read_bytes().splitlines()[: args.limit]))
    lm, own = llm.load(args.model), [[args.listing.parent / record["image"]] for record in records]
    for name, images in (("their own images", own), ("shuffled images", random.Random(0).sample(own, len(own)))):
        batches = (images[start : start + BATCH] for start in range(0, len(images), BATCH))
        captions = [
            c for part in batches for c in lm.generate([""] * len(part), images=part, temperature=0, max_tokens=32)
        ]
        right = sum(caption == record["text"] for caption, record in zip(captions, records, strict=True))
        print(f"{right / len(records):.1%} of {len(records):,} captions are right with {name}", flush=True)


if __name__ == "__main__":
    main()
