"""What get_pipeline and explain_module say: every norm is taken, or is named with its reason."""

import logging
import re

import pytest
from support.cuda import TARGET, Model
from support.graphs import launches, lower, random_arguments, run
from support.norms import assert_close, relax_module
from tvm import relax
from tvm.relax import op

from tvm_norm_rule import Cause, FuseNorms, NormRule, Plan, compat, explain_module, get_pipeline
from tvm_norm_rule.profile.models.model import from_module

KINDS = {"x": ((2, 6, 3, 5), "float32"), "w": ((5,), "float32"), "c": ((6,), "float32")}


def length(x, axes):
    """As the torch importer spells it."""
    return op.power(op.sum(op.power(op.abs(x), relax.const(2.0)), axes, True), relax.const(0.5))


def rms(x, axis=-1):
    return x * op.rsqrt(op.mean(x * x, [axis], keepdims=True))


def grn(x, w, c):
    size = length(x, [1, 2])
    return w * (x * (size / (op.mean(size, [-1], keepdims=True) + relax.const(1e-6)))) + x


def needs_its_own_step(x, w, c):
    statistic = op.mean(x * x, [-1], keepdims=True)
    return (x + op.nn.softmax(statistic, 1)) * op.rsqrt(statistic)


def library_between(x, w, c):
    emit = relax.BlockBuilder.current().emit
    statistic = emit(op.mean(x * x, [-1], keepdims=True))
    other = emit(relax.call_dps_packed("library", (x,), compat.type_of(x)))
    return x * op.rsqrt(statistic), other


DECLINED = {
    "in integers": (
        lambda x, w, c: (
            x * op.rsqrt(op.astype(op.sum(op.square(op.astype(x, "int32")), [-1], True), "float32"))
        ),
        "int32",
    ),
    "cycle": (needs_its_own_step, "feeds a later one"),
    "library call": (library_between, "call into a library"),
}


def warnings_of(mod, caplog):
    with caplog.at_level(logging.INFO, "tvm_norm_rule"):
        built = get_pipeline(TARGET)(mod)
    return built, [r.message for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.mark.parametrize(("build", "words"), DECLINED.values(), ids=DECLINED)
def test_a_declined_norm_is_named_once_with_one_reason_at_every_stage(build, words, caplog):
    mod = relax_module(lambda x, w, c: (build(x, w, c), build(op.nn.softmax(x), w, c)), **KINDS)
    ((name, refusal),) = explain_module(mod, TARGET).items()
    assert not refusal and re.search(words, refusal.reason)
    assert not re.search(r"FuseNorms|[`\[.]|v_ax", refusal.reason)

    built, (warning,) = warnings_of(mod, caplog)
    assert name in warning and warning.endswith(refusal.reason)
    assert explain_module(built, TARGET) == {name: refusal}

    (in_pieces,) = explain_module(lower(FuseNorms()(mod)), TARGET).values()
    assert not in_pieces and "FuseNorms" not in in_pieces.reason


def test_norms_of_one_shape_keep_their_own_reasons():
    def build(x, w, c):
        return needs_its_own_step(x, w, c), *library_between(op.nn.softmax(x), w, c)

    verdicts = explain_module(relax_module(build, **KINDS), TARGET).values()
    assert [verdict.code for verdict in verdicts] == [Cause.IN_PIECES] * 2
    assert sorted(verdict.reason[:14] for verdict in verdicts) == [
        "a call into a ",
        "another kernel",
    ]


def test_a_declined_norm_is_built_as_stock_builds_it():
    mod = relax_module(needs_its_own_step, **KINDS)
    with TARGET:
        stock = Model(mod, relax.get_default_pipeline)
    assert Model(mod).source == stock.source


def test_the_profiler_counts_the_kernels_that_get_pipeline_ships():
    def build(x, w, c):
        return op.power(op.nn.softmax(rms(x) * w), relax.const(3.0)), needs_its_own_step(x, w, c)

    mod = relax_module(build, **KINDS)
    counted, built = from_module(mod, TARGET, []).shipped, get_pipeline(TARGET)(mod)
    names = {name.name_hint for name in counted.functions}
    assert "fused_rms_norm" in names and names <= {name.name_hint for name in built.functions}
    assert "T.pow" not in counted.script()


def test_a_global_response_norm_is_taken_as_two_kernels(caplog):
    mod = relax_module(grn, **KINDS)
    verdicts = explain_module(mod, TARGET).values()
    assert [(plan.kind, plan.width) for plan in verdicts] == [
        ("global_response_norm", 18),
        ("global_response_norm", 5),
    ]
    arrays = random_arguments(mod)
    assert_close(Model(mod).run(*arrays)[0], run(lower(mod), *arrays)[0], "float32", steps=8)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("build", [lambda x, w, c: rms(x) * w, lambda x, w, c: x / length(x, [1])])
def test_a_taken_norm_is_reported_and_is_known_as_ours_in_the_finished_build(build, caplog):
    mod = relax_module(build, **KINDS)
    built, warnings = warnings_of(mod, caplog)
    assert not warnings and "norm kernels taken: fused_rms_norm" in caplog.text
    verdicts = explain_module(built, TARGET)
    assert isinstance(verdicts["fused_rms_norm"], Plan) and verdicts == explain_module(mod, TARGET)
    assert NormRule().apply(built["fused_rms_norm"], TARGET, False) is None

    (in_pieces,) = explain_module(lower(mod), TARGET).values()
    (by_stock,) = explain_module(relax.get_default_pipeline(TARGET)(mod), TARGET).values()
    assert not in_pieces and "another rule" in str(by_stock)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, w, c: op.nn.softmax(op.sqrt(x) * w),
        lambda x, w, c: op.nn.batch_norm(x, c, c, c, c, 1, training=False)[0],
        lambda x, w, c: op.sqrt(op.matmul(x, w)),
        lambda x, w, c: op.std(x, [-1]),
        lambda x, w, c: x * op.rsqrt(w),
    ],
    ids=["root", "batch_norm", "root of a product", "statistic alone", "root of a weight"],
)
def test_what_is_no_norm_gets_no_warning(build, caplog):
    mod = relax_module(build, **KINDS)
    assert explain_module(mod, TARGET) == {} and warnings_of(mod, caplog)[1] == []


def test_a_norm_outside_dataflow_blocks_is_taken():
    mod = relax.transform.ToNonDataflow()(relax_module(lambda x, w, c: rms(x) * w, **KINDS))
    assert [bool(verdict) for verdict in explain_module(mod, TARGET).values()] == [True]


@pytest.mark.parametrize(
    ("build", "warns"),
    [
        (rms, True),
        (lambda x: x / length(x, [-1]), True),
        (lambda x: x * op.rsqrt(op.variance(x, [-1], True)), False),  # one kernel, which is taken
        (lambda x: op.nn.softmax(x) * op.rsqrt(x), False),
        (lambda x: op.matmul(x, op.permute_dims(x, [0, 1, 3, 2])), False),
    ],
    ids=["rms", "l2", "whole", "softmax", "gram"],
)
def test_the_rule_alone_names_fuse_norms_for_a_norm_in_pieces(build, warns, caplog):
    mod = lower(relax_module(build, x=KINDS["x"]))
    for func in launches(mod):
        NormRule().apply(func, TARGET)
    said = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert bool(said) == warns and all("run FuseNorms" in message for message in said)
