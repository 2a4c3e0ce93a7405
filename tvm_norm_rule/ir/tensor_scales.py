"""How the scaling of a whole tensor is shared out, where each block first merges all maxima."""

# With so many, all rows together read what a GPU moves in the time of a launch.
MOST_MAXIMA_FOR_EACH_ROW = 1024
# One to two for each SM of a large GPU. Any further block would read all maxima once more.
_BLOCKS = range(264, 127, -1)
_LEAST_ELEMENTS_FOR_EACH_MAXIMUM = 4
_VECTOR = 8


def pieces_for_scaling(elements: int, maxima: int) -> int | None:
    """Return into how many equal runs to cut a tensor whose rows are too many to read them all."""
    if maxima <= MOST_MAXIMA_FOR_EACH_ROW:
        return None
    most = elements // (maxima * _LEAST_ELEMENTS_FOR_EACH_MAXIMUM)
    fitting = (count for count in _BLOCKS if count <= most and elements % (count * _VECTOR) == 0)
    return next(fitting, None)
