# Source this to set PYTHON to the checkout's own environment, with the tools for tests and linting.
ALWAYS_VENV=1
EXTRAS=dev,hf,tensorboard,wandb,eval
NEEDED_MODULES="pytest xdist hypothesis ruff mypy matplotlib transformers pyarrow tensorboard wandb lm_eval peft"
source "$(dirname "${BASH_SOURCE[0]}")/../examples/environment.sh"
