"""The sweep of norm kernels: its cases, its peers, its targets and its tables."""
