#!/usr/bin/env bash
# Runs the test suite, installing what it needs. Arguments go to pytest, which then uses one worker.
set -euo pipefail

source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$ROOT"

# The contract tests read operator schemas from these. They stay off sys.path: without CANN they break `import torch`.
for version in 2.13.0 2.7.1.post4; do
    folder=${MEGATRON_NPU_WHEEL_DIR:-$ROOT/.venv/torch-npu}/torch-npu-$version
    [[ -d $folder/torch_npu ]] || "$PYTHON" -m pip install --quiet --no-deps --no-compile --target "$folder" "torch-npu==$version" ||
        [[ -z ${NEEDS_TORCH_NPU:-} ]]
done
# Its interpreter runs the GPU's kernels on a CPU. The rest of the suite runs without it.
folder=${MEGATRON_NPU_TRITON_DIR:-$ROOT/.venv/triton}
[[ -d $folder/triton ]] || "$PYTHON" -m pip install --quiet --no-deps --target "$folder" triton==3.7.1 ||
    [[ -z ${NEEDS_TRITON:-} ]]

"$PYTHON" -m compileall -q megatron_npu # where PYTHONDONTWRITEBYTECODE is set, each rank would compile it again
# One worker often waits, for ranks to start or for a timeout. With two, a second thread in each would only spin.
if (($# == 0)); then
    export OMP_NUM_THREADS=1
    set -- --numprocesses 2 --dist loadfile
fi
exec "$PYTHON" -m pytest "$@"
