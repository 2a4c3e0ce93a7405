"""The points of the norm sweep."""

import itertools
import math
from dataclasses import dataclass

from ..profile.records import Case
from ..profile.run.runners import NotCovered

ROW_OPS = ("rms_norm", "layer_norm", "add_rms_norm")  # what the hand-written peers have
CHAIN = "decode_chain"  # a norm between two matrix-vector products, so it has one row
OPS = (*ROW_OPS, "group_norm_silu", "channels_first", "rms_norm_fp8", CHAIN)
DTYPES = ("float16", "bfloat16", "float32")
EPS = 1e-5
PIXELS = 64  # in a feature map of channels_first, where each pixel is a row
# The length of the chain's first and last vector. A matrix is then like a 4-bit one of 4096 x 4096.
CHAIN_ENDS = 1024
GROUPS = 32  # of a diffusion model's group norm
FP8_MAX = 448.0
SMALLEST_MAXIMUM = 1e-10
NVFP4 = "rms_norm_nvfp4"
STREAMS = "streams_rms_norm"
CAUSAL_PAD = "norm_silu_pad"
WITH_NEIGHBOURS = (NVFP4, STREAMS, CAUSAL_PAD)
NVFP4_GROUP = 16
NVFP4_SCALES = (2**-6, FP8_MAX)  # the range of e4m3's normal numbers
E2M1_MAX = 6.0
E2M1_SIGN = 8
HIGH_NIBBLE = 16
E2M1_EDGES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # halfway between its magnitudes
CAUSAL_PADDING = ((2, 0), (1, 1), (1, 1))  # before and behind the frames, lines and pixels


@dataclass(frozen=True)
class Grid:
    ops: tuple[str, ...] = OPS
    dtypes: tuple[str, ...] = ("float16", "bfloat16")
    widths: tuple[int, ...] = (128, 768, 2880, 4096, 8192, 16384)
    rows: tuple[int, ...] = (1, 6, 32, 512, 8192, 32768)

    @property
    def cases(self) -> list[Case]:
        points = itertools.product(self.ops, self.dtypes, self.widths, self.rows)
        cases = (Case(op, dtype, rows, width) for op, dtype, width, rows in points)
        return [case for case in cases if case.op != CHAIN or case.rows == 1]


# Few enough that torch.compile, which compiles for each case, leaves it within five minutes.
QUICK = Grid(ROW_OPS, dtypes=("float16",), widths=(128, 4096), rows=(1, 8192))


def require_row_op(case: Case) -> None:
    if case.op not in ROW_OPS:
        raise NotCovered(f"only its {', '.join(ROW_OPS)} are compared")


def real_size(op: str, samples: int, *sample: int) -> Case:
    return Case(op, "float16", samples, math.prod(sample), list(sample))


REAL_SIZES = (
    real_size("rms_norm", 8, 131072),
    real_size("rms_norm", 2048, 32768),
    real_size("layer_norm", 8192, 1001),
    # Stable Diffusion's UNet and VAE, with their SiLU.
    real_size("group_norm_nchw", 2, 320, 64, 64),
    real_size("group_norm_nchw", 1, 512, 64, 64),
    real_size("group_norm_nchw", 1, 128, 512, 512),
    real_size("group_norm_nhwc", 2, 64, 64, 320),
    real_size("group_norm_nhwc", 1, 512, 512, 128),
    real_size("instance_norm_nhwc", 1, 128, 128, 64),
    # ConvNeXt's first and last stage.
    real_size("channels_first", 64, 96, 56 * 56),
    real_size("channels_first", 64, 768, 7 * 7),
    real_size(NVFP4, 8192, 4096),
    real_size(STREAMS, 8192, 4, 4096),
    # The last stage of Wan's VAE, for one frame.
    real_size(CAUSAL_PAD, 1, 96, 1, 480, 832),
)
