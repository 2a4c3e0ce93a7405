"""Tests that compile CUDA with NVRTC, and execute it on a GPU or on the stand-in driver."""
