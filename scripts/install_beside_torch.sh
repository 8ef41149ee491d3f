#!/usr/bin/env bash
# Install this checkout for the `python` on the path, and keep its torch, Transformer Engine and Apex.
# Usage: install_beside_torch.sh [EXTRAS], such as serve,wandb
set -euo pipefail
cd "$(dirname "$0")/.."
export PIP_NO_CACHE_DIR=1

compiled() {
  python -m pip list --format=freeze | grep -iE '^(torch|torchvision|(pytorch.)?triton|transformer.engine[a-z0-9_-]*|apex)=='
}

if ! kept=$(compiled) || ! grep -q '^torch==' <<<"$kept"; then
  echo "error: $(command -v python) has no torch to keep" >&2
  exit 2
fi

# An NGC image names /etc/pip/constraint.txt in this variable, which can hold back packages that megalign needs newer.
# Ours holds only what was compiled for the image, and the tested versions of what decides a run's results.
PIP_CONSTRAINT=$(mktemp)
export PIP_CONSTRAINT
trap 'rm -f "$PIP_CONSTRAINT"' EXIT
{
  echo "$kept"
  grep -E '^(megatron-core|megatron-bridge|nvidia-modelopt|peft|transformers)==' constraints.txt
} >"$PIP_CONSTRAINT"

python -m pip install ".${1:+[$1]}"
# Bridge's declared requirements cannot be resolved. pyproject.toml lists those that its import needs.
python -m pip install --no-deps megatron-bridge

printf 'Kept:\n%s\n' "$kept"
