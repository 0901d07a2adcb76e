#!/usr/bin/env bash
# Usage: install.sh VENV [RELEASE]
# Builds an environment in which vLLM's own wheel runs on CPU torch. Nothing is compiled.
# Without a release it has the oldest that omnictl supports, with vLLM-Omni and verl, which need that one.
set -euo pipefail
venv=${1:?usage: install.sh VENV [RELEASE]}
release=${2:-}
here=$(cd "$(dirname "$0")" && pwd)

"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --no-compile uv torch==2.13.0
add() { "$venv/bin/uv" pip install --quiet --python "$venv" "$@"; }

engines=("vllm==$release") platforms=(--editable "$here")
if [ -z "$release" ]; then
    engines=(vllm==0.32.0 vllm-omni==0.32.0rc1)
    platforms+=(--editable "$here/../vllm_omni")
fi
add --no-deps "${engines[@]}" torchvision==0.28.0 torchaudio==2.11.0
"$venv/bin/python" "$here/requirements.py" "${engines[@]%==*}" >"$venv/requirements.txt"
# With Triton importable, vLLM picks GPU kernels. xgrammar asks for it but does not need it.
echo 'triton; sys_platform == "none"' >"$venv/overrides.txt"
add --override "$venv/overrides.txt" --requirement "$venv/requirements.txt" \
    torch==2.13.0 transformers==5.19.0 'ray[default]==2.61.0' peft pytest pytest-timeout \
    --editable "$here/../../.." "${platforms[@]}"

if [ -z "$release" ]; then
    # verl's own pins and tensordict's would move the engines', so this names only what they import.
    "$venv/bin/uv" pip freeze --quiet --python "$venv" --exclude-editable >"$venv/pins.txt"
    add --constraint "$venv/pins.txt" codetiming==1.4.0 datasets==5.2.0 hydra-core==1.3.0 importlib-metadata orjson
    add --no-deps verl==0.9.1 trl==1.20.0 tensordict==0.10.0 pyvers==0.1.0
fi

# The compiled halves of torchvision and torchaudio need a CUDA build of torch. The engines use only their Python.
site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# The files may be hard links into uv's cache, so replace them and never write through them.
rm -f "$site/torchvision/_meta_registrations.py" "$site"/torchaudio/lib/*.so
touch "$site/torchvision/_meta_registrations.py"
