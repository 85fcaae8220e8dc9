#!/usr/bin/env bash
# Puts NVIDIA's CUDA 13 compiler in the folder $1, by pip. It is then $1/bin/nvcc.
set -euo pipefail
python3 -m pip install -q --target "$1/packages" "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"
cd "$1"
mv packages/nvidia/cu13/* .
# nvcc and CMake look for the layout of the full toolkit.
ln -s lib lib64
ln -s libcudart.so.13 lib/libcudart.so
