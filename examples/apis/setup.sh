#!/usr/bin/env bash
# Install servers that speak Ollama's and Bedrock's own APIs into DIR. Needs micromamba.
set -euo pipefail
[ $# = 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }
mkdir -p "$1"
cd "$1"

# Ollama's runner crashes in an environment that it shares with llama.cpp.
[ -x ollama/bin/ollama ] || micromamba create -q -y -p "$PWD/ollama" -c conda-forge 'ollama=0.24.0=cpu*'
[ -x ministack-1.5.33/bin/ministack ] && exit
python3 -m venv ministack-1.5.33
ministack-1.5.33/bin/pip install --quiet --no-compile ministack==1.5.33
