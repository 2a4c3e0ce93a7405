"""What each kind of kernel decides for a part of a norm."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ..ir.norm import Part
from .device import Device
from .layout import Choices, Layout


@dataclass(frozen=True)
class Tiling(ABC):
    """A part, with the neighbouring elements that one thread handles together."""

    part: Part  # with its rows and columns in the order in which threads take them
    vector: int  # along the row

    @abstractmethod
    def threads(self, device: Device, choices: Choices) -> Layout:
        """Return the layout of its threads, with nothing kept in registers yet."""

    @abstractmethod
    def alone(self, device: Device, choices: Choices, capacity: int | None) -> Layout:
        """Lay it out with the blocks and the shared memory to itself, for rows up to `capacity`."""

    @abstractmethod
    def in_block(self, layout: Layout, block_threads: int, device: Device) -> Layout:
        """Return the layout for blocks of a size that another part of the launch has set."""

    @property
    def gains_from_aligned_width(self) -> bool:
        """Whether a symbolic width is worth kernels for being a multiple of a vector."""
        return True

    @abstractmethod
    def symbolic_tiers(self, device: Device, is_aligned: bool) -> list[tuple[int | None, int]]:
        """Return the threads of a row and the widest row, for each kernel of a symbolic width."""

    def widest_whole_row(self, device: Device) -> int | None:
        """Return the widest row that is not sliced, or None if the registers decide that."""
        return None

    @abstractmethod
    def slice_width(self, device: Device) -> int:
        """Return the number of columns in each slice of a long row."""

    def threads_of_slice(self, device: Device) -> int | None:
        """Return the threads of a row in each slice, or None if `threads` is to choose them."""
        return None
