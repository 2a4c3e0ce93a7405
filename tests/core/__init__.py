"""Tests that need only TVM."""
