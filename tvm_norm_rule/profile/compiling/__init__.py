"""From a module to compiled kernels, with their bytes counted."""
