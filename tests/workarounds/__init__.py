"""Tests that each workaround works, and that TVM still needs it."""
