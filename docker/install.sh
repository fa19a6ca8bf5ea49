#!/bin/sh
# Both images' install step: sh docker/install.sh SOURCE VENV TORCH_INDEX
# Builds the wheel from SOURCE, and installs it into a new VENV with the tested versions.
set -eu
source=$1 venv=$2 index=$3
wheels=$(mktemp -d)
python3 -m venv "$venv"
# That index need not have the tested versions of torch's dependencies. The last step brings them.
"$venv/bin/pip" install --no-cache-dir --index-url "$index" torch==2.13.0
"$venv/bin/pip" wheel --no-cache-dir --no-deps --wheel-dir "$wheels" "$source"
"$venv/bin/pip" install --no-cache-dir --constraint "$source/constraints.txt" "$wheels"/*.whl
rm -r "$wheels"
