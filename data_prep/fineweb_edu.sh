#!/usr/bin/env bash
# FineWeb-Edu to a tokenizer and shards. Usage: fineweb_edu.sh OUT [FOLDER_OR_URL] [llm shard's options]
# By default it streams the sample of 10B tokens from the Hub. Run it again to continue.
set -euo pipefail
out=$1 source=${2:-hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT}

[ -f "$out/tokenizer/tokenizer.json" ] ||
  llm tokenizer "$source" --skip-bad --vocab-size "${VOCAB_SIZE:-32768}" --out "$out/tokenizer"
# Its crawls were deduplicated one by one, so a page can be in several.
llm shard "$source" --tokenizer "$out/tokenizer" --out "$out/shards" --dedup --val-fraction 0.001 "${@:3}"
