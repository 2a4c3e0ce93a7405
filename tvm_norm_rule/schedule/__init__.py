"""From a `Norm` and a device to launches, and the `Plan` that reports them.

Each kind of kernel has a file, which goes from recognising it to its threads and its slices:

    contiguous.py   a row lies along memory, as a token's does
    odd_width.py    the same, where rows start between vectors
    strided.py      neighbouring rows are neighbours in memory, as for channels first
    interleaved.py  short runs of neighbouring rows take turns, as for channels-last groups
    long_rows.py    any of those, where no block can keep a row

`choice.py` picks one for each part of a norm. Their thresholds come from hardware limits, counted
instructions and what other libraries use. docs/benchmark.md says how to set them by timing.
"""
