#!/usr/bin/env bash
# Run every test that uses a GPU, then the GPU benchmarks. It installs and downloads nothing:
# $PYTHON needs CuPy, Anabranch's requirements, pytest with its asyncio and timeout plugins, and
# hypothesis. With PyTorch and SciPy it also compares the operators, and with transformers a model.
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
tests=("$python" -m pytest -q -rsfE --skip-uninstalled)
"${tests[@]}" -k 'cuda or gpu' --ignore tests/oracle --ignore tests/engine/cluster \
    --ignore tests/examples "$@" || status=1
if "$python" -c 'import scipy, torch' 2>/dev/null; then
    "${tests[@]}" --timeout 900 tests/oracle/test_aten_operators.py "$@" || status=1
fi
mapfile -t benchmarks < <(basename -a -s .py benchmarks/gpu*.py)
"$python" -m benchmarks "${benchmarks[@]}" || status=1
exit $status
