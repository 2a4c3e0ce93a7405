"""Writes into a part of a tensor: their places, their kernels, and their order in a function."""
