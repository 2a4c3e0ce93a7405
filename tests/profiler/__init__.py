"""Tests of the profiler, the benchmark and the kit."""
