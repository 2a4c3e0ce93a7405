"""Tests of the mlc-llm flag."""
