# Source this to set PYTHON to an interpreter that can import megatron_npu and the modules in NEEDED_MODULES.
# If the present one cannot, this makes .venv in the checkout and installs the package there with EXTRAS.
# The new environment sees the packages that are already installed, so torch and torch_npu are never replaced.

# Values from a file that was saved on Windows end in a carriage return, and a ~ in quotes is not expanded.
for name in DATA_PATH TOKENIZER_MODEL OUTPUT_DIR PYTHON VENV NPROC_PER_NODE NNODES NODE_RANK MASTER_ADDR MASTER_PORT \
    MEGATRON_NPU_DEVICE MODEL_PATH SFT_DATA DPO_DATA QUESTIONS; do
    value=${!name:-}
    [[ -n $value && ! -e $value ]] || continue
    value=${value//$'\r'/}
    [[ $value != '~' && $value != '~/'* ]] || value=$HOME${value:1}
    printf -v "$name" %s "$value"
done

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${VENV:-$ROOT/.venv}
BASE_PYTHON=${PYTHON:-$(command -v python3 || command -v python)}

# Looks without importing, and from outside the checkout, where the source folder itself would be found.
has_modules() {
    local python=$1
    shift
    (cd / && "$python" -c 'import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))' "$@") 2>/dev/null
}

# shellcheck disable=SC2206
needed=(megatron_npu torch numpy sentencepiece tiktoken safetensors tqdm yaml packaging ${NEEDED_MODULES:-})
if has_modules "$BASE_PYTHON" "${needed[@]}" && [[ -z ${ALWAYS_VENV:-} ]]; then
    PYTHON=$BASE_PYTHON
else
    PYTHON=$VENV/bin/python
    if ! has_modules "$PYTHON" "${needed[@]}"; then
        echo "Installing megatron_npu into $VENV"
        "$BASE_PYTHON" -m venv "$VENV"
        if has_modules "$BASE_PYTHON" torch; then
            # Unlike --system-site-packages, this also works when the base is a virtual environment itself.
            "$BASE_PYTHON" -c '
import site
for folder in site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE):
    print(f"import site; site.addsitedir({folder!r})")' \
                >"$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/inherited.pth"
        fi
        # Pinning what is there makes pip stop, rather than upgrade, if it is too old.
        torch_version=$("$PYTHON" -c 'from importlib.metadata import version; print(version("torch"))' 2>/dev/null || echo 2.13.0)
        "$PYTHON" -m pip install --quiet "torch==$torch_version" --editable "$ROOT${EXTRAS:+[$EXTRAS]}"
    fi
    # An inherited torch brings no torchrun, and the one outside would start its ranks in a Python without the package.
    if [[ ! -e $VENV/bin/torchrun ]]; then
        printf '%s\n' '#!/bin/sh' 'exec "$(dirname "$0")/python" -m torch.distributed.run "$@"' >"$VENV/bin/torchrun"
        chmod +x "$VENV/bin/torchrun"
    fi
fi

# torch_npu without CANN breaks `import torch`, and torchrun with it.
if has_modules "$PYTHON" torch_npu; then
    "$PYTHON" -c 'from megatron_npu.installation import exit_unless_torch_imports; exit_unless_torch_imports()' || exit
fi
