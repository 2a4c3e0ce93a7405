"""The Python in the README and in docs/getting-started.md runs as it is written."""

import numpy as np
import pytest
from support.cuda import ARCH
from support.programs import ROOT, WITHOUT_OUR_PACKAGE, python_blocks, run_program

pytestmark = pytest.mark.models
PAGE, NAME = "docs/getting-started.md", "HuggingFaceTB/SmolLM2-135M-Instruct"
SAVING = "\nnp.savez('last', tokens=tokens, logits=logits.numpy())\n"


@pytest.mark.parametrize("gpu", [False, True])
def test_the_readme(gpu, tmp_path):
    whole_model, with_the_list = python_blocks("README.md")
    run_program(whole_model, tmp_path, gpu=gpu)
    (line,) = run_program(with_the_list, tmp_path, gpu=gpu).splitlines()
    assert line.startswith("rms_norm: rms_norm of width 768: ")
    for name, kernel in (("model.so", b"fused_layer_norm_kernel"), ("head.so", b"rms_norm_kernel")):
        library = (tmp_path / name).read_bytes()
        assert kernel in library and b"cubin" in library and b"shfl.sync.bfly" in library


def test_getting_started_generates_what_pytorch_does(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    build, run = python_blocks(PAGE)
    verdicts = run_program(build.replace("sm_90", ARCH), tmp_path, gpu=False).splitlines()
    kinds = {line.split(": ")[1] for line in verdicts}
    assert kinds == {"rms_norm of width 576", "write of width 64"}
    text = run_program(WITHOUT_OUR_PACKAGE + run + SAVING, tmp_path)
    assert sum(line in (ROOT / PAGE).read_text() for line in verdicts) == 2
    assert text.startswith("The capital of France is Paris.")

    last, tokenizer = np.load(tmp_path / "last.npz"), AutoTokenizer.from_pretrained(NAME)
    tokens, prompt = last["tokens"], len(tokenizer("The capital of France is").input_ids)
    with torch.no_grad():
        models = (AutoModelForCausalLM.from_pretrained(NAME, dtype=t) for t in ("auto", "float32"))
        narrow, wide = (
            model(torch.tensor(tokens[None, :-1])).logits[0, prompt - 1 :].float().numpy()
            for model in models
        )
    # Each token is PyTorch's, or as close to it as PyTorch's own two precisions are to each other.
    chosen = wide[np.arange(len(wide)), tokens[prompt:]]
    assert (wide.max(-1) - chosen <= np.abs(narrow - wide).max(-1)).all()
    ours, theirs = (np.linalg.norm(logits - wide[-1]) for logits in (last["logits"], narrow[-1]))
    assert ours <= 2 * theirs
