#!/usr/bin/env bash
# TinyStories to a tokenizer and shards. Usage: tinystories.sh OUT [FOLDER_OR_URL] [llm shard's options]
# By default it streams the second version from the Hub. Run it again to continue.
set -euo pipefail
out=$1 files=${2:-hf://datasets/roneneldan/TinyStories}/TinyStoriesV2-GPT4
stories=("$files-train.txt" --separator '<|endoftext|>')

[ -f "$out/tokenizer/tokenizer.json" ] ||
  llm tokenizer "${stories[@]}" --skip-bad --vocab-size "${VOCAB_SIZE:-4096}" --out "$out/tokenizer"
llm shard "${stories[@]}" --val "$files-valid.txt" --tokenizer "$out/tokenizer" --out "$out/shards" --dedup "${@:3}"
