#!/usr/bin/env bash
# Dolma to a tokenizer and shards. Usage: dolma.sh OUT FOLDER_OR_URL [llm shard's options]
# Only `documents/` is read: `attributes/` has files of the same names, which hold no text. Run it again to continue.
set -euo pipefail
out=$1 source=$2/documents

[ -f "$out/tokenizer/tokenizer.json" ] ||
  llm tokenizer "$source" --skip-bad --vocab-size "${VOCAB_SIZE:-32768}" --out "$out/tokenizer"
llm shard "$source" --tokenizer "$out/tokenizer" --out "$out/shards" --val-fraction 0.0001 "${@:3}"
