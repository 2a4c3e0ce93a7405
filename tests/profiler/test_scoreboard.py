"""How the benchmark's times are held against its targets, on made-up times."""

import pytest

from tvm_norm_rule.benchmark.cases import CHAIN
from tvm_norm_rule.benchmark.scoreboard import (
    dependent_launch_rows,
    peer_rows,
    target_rows,
    winner_rows,
)
from tvm_norm_rule.profile import format_profile
from tvm_norm_rule.profile.records import (
    CANDIDATE,
    RULE_PDL,
    Case,
    Sweep,
    SweepKernel,
    Timing,
    Variant,
)


def scored(*cases):
    def kernel(rows, times):
        variants = [
            Variant(
                name.replace("_", CANDIDATE),
                timing=us and Timing(us, 0.01, "made up"),
                error=None if us else "wrong",
            )
            for name, us in times.items()
        ]
        return SweepKernel(
            "Norms", "", 1, 8, [], variants, case=Case("rms_norm", "float16", rows, 64)
        )

    return Sweep("", "cuda", "sm_90", [kernel(*case) for case in cases], measured=True)


def test_the_scoreboard():
    profile = scored(
        (1, {"NormRule": 2, "stock": 4, "torch": 3, "quack": 1, "copy": 1.9, "_a": 1, "_b": 2}),
        (8192, {"NormRule": 10, "stock": 80, "torch": 20, "copy": 9, "_a": 40, "_b": 2.5}),
    )
    rows = target_rows(profile)
    assert [row["value"] for row in rows] == pytest.approx([0.9, 0.95, 2, 4, 0.5, 1])
    assert [row["met"] for row in rows] == ["no", "yes", "yes", "yes", "no", "no"]
    assert [(r["winner"], r["gain"]) for r in winner_rows(profile)] == [("b", pytest.approx(2))]


@pytest.mark.parametrize(
    ("peers", "met"),
    [
        ({}, "not contested"),
        ({"dl.RMSNorm": 4}, "not contested"),
        ({"dl.RMSNorm": 4, "torch": 3, "FlashInfer": None}, "not contested"),
        ({"dl.RMSNorm": 1}, "no"),
        ({"torch": 3, "FlashInfer CUDA": 3}, "yes"),
    ],
    ids=str,
)
def test_the_target_against_peers_is_claimed_only_against_a_hand_written_kernel(peers, met):
    profile = scored((1, {"NormRule": 2, **peers}))
    ran = [name for name, time in peers.items() if time]
    assert [(r["met"], r["against"]) for r in target_rows(profile)[-2:]] == [
        (met, ", ".join(ran) or "nobody")
    ] * 2
    assert [row["peer"] for row in peer_rows(profile) if row["ran"] == "yes"] == ran
    assert any(
        line.split()[:2] == ["quack", "no"]
        for line in format_profile(profile, "table").splitlines()
    )


def test_a_case_in_which_the_rule_failed_loses_the_target():
    profile = scored((1, {"NormRule": 2, "stock": 9}), (2, {"NormRule": None, "stock": 9}))
    assert [row["met"] for row in target_rows(profile)[2:4]] == ["no", "no"]


def test_dependent_launch_has_a_target_of_its_own_and_is_no_peer():
    times = {"NormRule": 3, RULE_PDL: 2, "FlashInfer CUDA": 9, "FlashInfer CUDA PDL": 2.4}
    profile = scored(
        (1, times), (33, times | {RULE_PDL: 9}), (1, {"NormRule": 8, RULE_PDL: 7.5, "stock": 1})
    )
    profile.kernels[2].case.op = CHAIN
    *_, stock, _, peers, _, ours = target_rows(profile)
    assert (stock["cases"], peers["value"]) == (0, pytest.approx(3))
    assert (ours["value"], ours["cases"], ours["met"]) == (pytest.approx(1.2), 1, "yes")
    assert [(r["alone"], r["chained"]) for r in dependent_launch_rows(profile)] == [(1, 0.5)]
    assert target_rows(scored((1, times | {RULE_PDL: 2.2})))[-1]["met"] == "no"
    assert target_rows(scored((1, {"NormRule": 3, RULE_PDL: 2})))[-1]["met"] == "not contested"


def test_a_peer_with_pdl_is_set_only_against_the_rule_with_pdl():
    times = {"NormRule": 4, "NormRule PDL": 2, "FlashInfer": 5, "FlashInfer PDL": 3}
    profile = scored((1, times))
    worst, _, with_pdl = target_rows(profile)[-3:]
    assert (worst["value"], worst["against"], with_pdl["value"]) == (
        1.25,
        "FlashInfer",
        pytest.approx(1.5),
    )
    gains = {row["peer"]: row["worst"] for row in peer_rows(profile) if row["cases"]}
    assert gains == {"FlashInfer": 1.25, "FlashInfer PDL": 1.5}
