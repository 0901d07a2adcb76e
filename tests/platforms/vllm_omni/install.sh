#!/usr/bin/env bash
# Usage: install.sh VENV
# vLLM and vLLM-Omni share one environment.
exec bash "$(dirname "$0")/../vllm/install.sh" "$@"
