"""A file for each kind of fault in TVM. docs/tvm-faults.md lists them, with their versions.

Each has a test that fails once TVM no longer has the fault.
"""
