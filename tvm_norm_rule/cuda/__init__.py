"""Compiles CUDA, counts the machine code, and finds the GPU. It needs only TVM's runtime."""
