"""Where each kernel is in an imported model, by the user's own names."""

import json
from collections import OrderedDict

import numpy as np
import onnx.parser
import pytest
from support.cuda import Model
from support.profiling import run, run_json
from support.programs import run_program
from tvm import relax

from tvm_norm_rule import from_exported_program, from_onnx, standin
from tvm_norm_rule.profile import ProfileError, format_profile, profile_model
from tvm_norm_rule.profile.report.trace import chrome_trace

pytestmark = [pytest.mark.filterwarnings("ignore::FutureWarning")]


def test_an_onnx_nodes_name_reaches_the_tables_the_json_and_the_trace(no_gpu):
    source = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
    g (float[8,64] x, float[64] w, float[64,64] m) => (float[8,64] y) {
        a = LayerNormalization(x, w)
        b = MatMul(a, m)
        c = Relu(b)
        d = LayerNormalization(c, w)
        y = Softmax(d)
    }""")
    names = ["/blocks.0/norm", "/blocks.0/MatMul", "/blocks.0/Relu", "/blocks.1/norm", "=head"]
    for node, name in zip(source.graph.node, names):
        node.name = name
    profile = profile_model(from_onnx(source))
    assert [kernel.modules for kernel in profile.kernels] == [
        ["/blocks.0/norm", "/blocks.1/norm"],
        ["/blocks.0/MatMul", "/blocks.0/Relu"],
        ["=head"],
    ]
    rows = json.loads(format_profile(profile, "json"))["tables"]["main: by module"]
    assert {row["module"]: row["launches"] for row in rows} == {
        "/blocks.*/norm": 2,
        "/blocks.*/MatMul": 1,
        "=head": 1,
    }
    assert sum(row["percent"] for row in rows) == pytest.approx(100)
    assert "'=head" in format_profile(profile, "csv")
    events = json.loads(chrome_trace(profile))["traceEvents"][2:]
    assert [event["args"]["module"] for event in events] == [*names[:2], *names[3:]]


@pytest.mark.models
def test_sizes_and_norms_go_by_the_users_names(no_gpu, tmp_path, capsys):
    import torch

    layers = {"norm": torch.nn.GroupNorm(2, 4, affine=False), "act": torch.nn.SiLU()}
    shapes = ({0: torch.export.Dim("batch")},)
    model = torch.nn.Sequential(OrderedDict(layers))
    program = torch.export.export(model, (torch.ones(3, 4, 8),), dynamic_shapes=shapes)
    mod = from_exported_program(program)
    with pytest.raises(ProfileError, match="--size batch=N"):
        profile_model(mod)
    (symbol,) = map(str, program.range_constraints)
    for name in ("batch", symbol):
        (kernel,) = profile_model(mod, sizes={name: 5}).kernels
        assert (kernel.name, kernel.modules) == ("group_norm", ["norm", "act"])
        assert kernel.arguments[0].shape == [5, 4, 8]

    torch.export.save(program, tmp_path / "model.pt2")
    assert "--size input_0=N" in run(capsys, "--model", tmp_path / "model.pt2")[2]
    assert run_json(capsys, "--model", tmp_path / "model.pt2", "--size", "input_0=2")["kernels"]


def small(kind):
    """A model of transformers, and its inputs by name."""
    import torch
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 64}
    tokens = {"input_ids": torch.arange(8)[None], "use_cache": False}
    if kind == "vit":
        config = transformers.ViTConfig(image_size=64, **sizes)
        return transformers.ViTForImageClassification(config), {
            "pixel_values": torch.ones(2, 3, 64, 64)
        }
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, num_key_value_heads=2, **sizes)
    return transformers.AutoModel.from_config(config), tokens


def exported(kind):
    import torch

    model, inputs = small(kind)
    return torch.export.export(model.eval(), (), inputs), inputs


@pytest.mark.models
def test_a_saved_model_of_transformers_loads_where_its_output_class_is_unknown(tmp_path):
    import torch

    torch.export.save(exported("vit")[0], tmp_path / "vit.pt2")
    source = """import sys
from tvm_norm_rule.profile.cli.command import main
assert main(["--model", "vit.pt2"]) == 0 and "transformers" not in sys.modules"""
    assert "classifier" in run_program(source, tmp_path, gpu=False)


@pytest.mark.models
@pytest.mark.standin
@pytest.mark.parametrize("kind", ["vit", "qwen3", "bert"])
def test_bytes_and_launches_are_those_that_the_stand_in_counts(kind, no_gpu):
    program, inputs = exported(kind)
    mod, weights = relax.frontend.detach_params(
        from_exported_program(program, keep_params_as_input=True)
    )
    model = Model(mod)
    given = [np.asarray(each) for each in inputs.values() if not isinstance(each, bool)]
    standin.driver().standin_take_bytes_touched(True)
    model.run(*given, *(weight.numpy() for weight in weights["main"]))
    touched = standin.driver().standin_take_bytes_touched(False)

    kernels = profile_model(mod).kernels
    assert sum(kernel.count * kernel.launches for kernel in kernels) == model.launches
    # The profiler takes each row that is looked up for another, and counts no workspace.
    assert sum(kernel.count * kernel.bytes for kernel in kernels) == pytest.approx(
        touched, rel=0.02
    )
