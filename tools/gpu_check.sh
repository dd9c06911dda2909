#!/usr/bin/env bash
# Run every test that uses a GPU, then the GPU benchmarks. It installs and downloads nothing:
# $PYTHON needs CuPy, Anabranch's requirements, pytest with its asyncio and timeout plugins, and
# hypothesis. With PyTorch and transformers it also compares a model with PyTorch.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

# The four folders as one package, which is what an install would make of them.
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
cp -r api "$site/anabranch"
cp -r devices futures engine "$site/anabranch"
export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

"$python" -c 'import anabranch; anabranch.Stream("cuda:0")' || exit
status=0
"$python" -m pytest -q -k 'cuda or gpu' --ignore tests/oracle --ignore tests/engine/cluster \
    --ignore tests/examples "$@" || status=1
mapfile -t benchmarks < <(basename -a -s .py benchmarks/gpu*.py)
"$python" -m benchmarks "${benchmarks[@]}" || status=1
exit $status
