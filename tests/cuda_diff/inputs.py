"""The functions and graphs whose CUDA is compared. Most are those that the tests execute."""

import hashlib
import json
import random
from dataclasses import dataclass
from functools import partial

import tvm
from on_cuda import (
    test_fuse,
    test_kernels,
    test_kinds,
    test_never_worse,
    test_real_sizes,
    test_views,
)
from support.norms import Spec, relax_module
from support.views import Graph, random_block

RANDOM_GRAPHS = 12
CONSTANT_WEIGHTS = ("w", "b")


@dataclass(frozen=True)
class Input:
    """A PrimFunc for the rule or a module for the pipeline, and how it is compiled."""

    program: object
    arch: str = "sm_90"
    candidates: bool = False
    dependent_launch: bool = False

    @property
    def options(self):
        return {name: value for name, value in vars(self).items() if name != "program"}

    @property
    def digest(self):
        text = self.program.script(show_meta=True) + repr(self.options)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def to_json(self):
        return json.dumps({"program": tvm.ir.save_json(self.program), **self.options})


def function(spec, **options):
    weights = [at for at, name in enumerate(spec.inputs) if name in CONSTANT_WEIGHTS]
    return Input(spec.func().with_attr("tvm_norm_rule.constants", weights), **options)


def graph(build, **options):
    return Input(Graph(build).mod, **options)


def quantised(width, group, dtype):
    return graph(lambda g: test_kinds.quantised(g.input(g.n, width).norm(), group, dtype))


def random_graph(feature, seed):
    return graph(lambda g: feature(g, random.Random(seed)))


def spelled_out(build):
    return Input(relax_module(build, x=test_fuse.X, w=test_fuse.W))


def strided(options):
    return Input(test_views.strided_function(options))


def makers():
    """Return a function that makes each input, by the input's name."""
    forms, layer = test_kernels.FORMS, test_kernels.LAYER
    found = {f"form/{name}": partial(function, spec) for name, spec in forms.items()}
    for width in (128, 768, 4096, 16384):
        spec = Spec(("n", width), residual=width == 768, centre=width == 4096)
        found[f"candidates/{width}"] = partial(function, spec, candidates=True)
    for width in (64, 1536, 3072, 5120, 6656, 8192, 12288, "h"):
        found[f"width/rms {width}"] = partial(function, Spec(("n", width)))
        found[f"width/layer {width}"] = partial(function, Spec(("n", width), **layer))
    for name in ("llama", "statistics", "width 24576", "width 200003"):
        found[f"dependent/{name}"] = partial(function, forms[name], dependent_launch=True)
    found["dependent/lookup"] = partial(graph, test_views.embedded, dependent_launch=True)
    for name in ("decode", "fp8"):
        found[f"sm_75/{name}"] = partial(function, forms[name], arch="sm_75")
    for options in ("strides=(1, 4)", "strides=(pitch, step), offset_factor=1"):
        found[f"strided/{options}"] = partial(strided, options)

    tables = {
        "view": test_views.WIDE | test_views.RIGHT,
        "group": test_kinds.GROUPS,
        "channels first": test_kinds.CHANNELS_FIRST,
        "real size": {way.id: way.values[0] for way in test_real_sizes.WAYS},
    }
    for kind, table in tables.items():
        found |= {f"{kind}/{name}": partial(graph, build) for name, build in table.items()}
    for case in ((4096, None, "int8"), (7168, 128, "float8_e4m3fn"), (40960, 128, "int8")):
        found[f"quantised/{case[0]}"] = partial(quantised, *case)
    for name, build in test_fuse.ONE_KERNEL.items():
        found[f"spelled out/{name}"] = partial(spelled_out, build)
    for seed in range(RANDOM_GRAPHS):
        found[f"random/{seed}"] = partial(random_graph, random_block, seed)
    for feature in (test_never_worse.with_unread_inputs, test_never_worse.assigned):
        found[f"random/{feature.__name__}"] = partial(random_graph, feature, 0)
    return found


def inputs(part_of_name):
    """Yield each input that has that text in its name, behind the name."""
    for name, make in makers().items():
        if part_of_name in name:
            yield name, make()
