#!/bin/sh
# Usage: install.sh VENV [RELEASE]
# Builds an environment in which SGLang's own wheel runs on a CPU, with this checkout of omnictl.
# Without a release it has the oldest that omnictl supports, with sglang-omni and verl, which need that one.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
venv=$1
release=${2:-}

[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
# pip, not uv, picks torch: only pip follows a machine's pip configuration to a CPU build.
"$venv/bin/python" -m pip install --quiet --no-compile uv torch==2.13.0
install() { "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "$@"; }
install -r "$here/requirements.txt" -e "$here/../../.."
install --no-deps "sglang==${release:-0.5.22}" torchvision==0.28.0 -e "$here"
[ -z "$release" ] || exit 0

# verl's own pins and tensordict's would move the engines', so this names only what they import.
"$venv/bin/uv" pip freeze --quiet --python "$venv/bin/python" --exclude-editable >"$venv/pins.txt"
install --constraint "$venv/pins.txt" ray==2.61.0 codetiming==1.4.0 datasets==5.2.0 hydra-core==1.3.0 \
    importlib-metadata cloudpickle cachetools
install --no-deps sglang-omni==0.1.9 verl==0.9.1 tensordict==0.10.0 pyvers==0.1.0
# sglang-omni's Qwen3-Omni stages import these. torchaudio's C libraries need CUDA, and it imports without them.
install --no-deps librosa==0.11.0 lazy-loader==0.6 soxr==1.2.0 torchaudio==2.11.1
rm -f "$venv"/lib/python*/site-packages/torchaudio/lib/*.so
