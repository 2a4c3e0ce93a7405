"""One file that runs the whole benchmark on an offline GPU machine. docs/gpu-kit.md says how."""
