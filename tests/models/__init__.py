"""Tests that need the `models` extra. Some download pretrained models."""
