"""Every layout, with every other option, gives one plain process's gradient. Real ranks; many cases to a launch."""

from functools import cache

import matrix
import pytest
import tiny
import torch
from matrix import ranks_of, whole
from reference import assert_same_but_for_fp8, errors, plain_name, their_gradient, theirs

from sapwood._config.schema import Lora
from sapwood._parallel.context import assign_nodes_to_ranks
from sapwood._plan.parallel_dims import ParallelDims

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("layouts")]
USUAL = {"lora": None, "recompute": "none", "tied": False, "share": True, "micro_tokens": 64, "family": "llama"}
CASES = {
    "-".join(f"{key}={value}" for key, value in case.items()).replace(" ", ""): case
    for case in matrix.every_pair(matrix.OPTIONS, cost=lambda case: ranks_of(case["layout"]))
} | {
    # torchtune crashes in the backward pass of the first, and llama-recipes' FLOP counter in the second.
    "tensor-and-sharded-on-packed-masked-data": USUAL | {"layout": (1, 2, 1, 2), "share": False},
    "sharded-lora-with-recomputation": USUAL | {"layout": (1, 2, 1, 1), "lora": {"rank": 3}, "recompute": "full"},
    "sharded-tensor-and-context-together": USUAL | {"layout": (1, 2, 2, 2), "tied": True, "family": "qwen3"},
    "pipeline-tensor-and-sharded": USUAL | {"layout": (1, 2, 1, 2, 2), "tied": True, "micro_tokens": 24},
}
# Layouts that divide a forest's queries take FlexAttention, which has no backward pass on a CPU.
FLASH_OPTIONS = {
    "layout": [(2, 1, 1, 1), (1, 2, 1, 1), (1, 1, 1, 2), (1, 1, 1, 1, 2)],
    "recompute": matrix.OPTIONS["recompute"],
    "lora": matrix.OPTIONS["lora"],
}
FLASH = USUAL | {"family": "qwen2", "more": {"attention": "flash"}}
CASES |= {f"flash-{case}".replace(" ", ""): FLASH | case for case in matrix.every_pair(FLASH_OPTIONS)}
CASES["flash-compiled-tensor-and-sharded"] = FLASH | {
    "layout": (1, 2, 1, 2),
    "recompute": "selective",
    "more": {"attention": "flash", "compile": True},
}
PIPELINE, EXPERT = (1, 1, 1, 1, 2), (1, 2, 1, 1, 1, 2)
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}  # no 8-bit block then straddles two ranks
# Settings with no plain counterpart, each held against one Sapwood process: its tolerance, and its layouts.
RELATIVE = {
    "random-weights": ({"init": "random"}, 1e-5, [(1, 2, 1, 2), PIPELINE]),
    "dropout": ({"lora": {"rank": 3, "dropout": 0.2}}, 1e-5, [(1, 2, 1, 2), (1, 1, 1, 4), (1, 2, 2, 1), PIPELINE]),
    "bf16": ({"precision": "bf16"}, 5e-2, [(1, 2, 1, 2), (2, 1, 2, 1), PIPELINE]),
    "bf16-lora": ({"precision": "bf16", "lora": {"rank": 3}}, 5e-2, [(1, 2, 1, 2)]),
    "qlora": ({"lora": {"rank": 3, "quantize": "nf4"}}, 1e-5, [(1, 2, 1, 2), (1, 1, 2, 1)]),
    "offload-chunks": ({"memory": {"offload": "all", "recompute": "full", "mlp_chunk": 8}}, 1e-5, [(1, 2, 1, 2)]),
    "expert-chunks": ({"memory": {"recompute": "full", "mlp_chunk": 8}}, 1e-5, [(1, 2, 1, 1, 2, 2)]),
    "8-bit": ({"optimizer.name": "adamw8bit", "init": "random", "model_config": WIDE}, 1e-3, [(1, 2, 1, 2)]),
    "bf16-state": ({"optimizer.dtype": "bf16", "precision": "bf16"}, 1e-1, [(2, 1, 1, 2)]),
    "compiled": ({"compile": True, "lora": {"rank": 3}, "memory.recompute": "selective"}, 1e-5, [(1, 2, 1, 2)]),
    "compiled-all": ({"compile": True, "memory.recompute": "full"}, 1e-5, [(1, 1, 2, 1), PIPELINE]),
    "compiled-experts": ({"compile": True, "lora": {"rank": 3, "dropout": 0.1}}, 1e-5, [(1, 1, 1, 2), EXPERT]),
    "compiled-recurrent": ({"compile": True, "memory.recompute": "full"}, 1e-5, [(1, 1, 2, 1)]),
    "muon": ({"optimizer.name": "muon"}, 1e-4, [(1, 2, 1, 2)]),
    "muon-experts": ({"optimizer.name": "muon"}, 1e-4, [(1, 4, 1, 1, 1, 2)]),
    "dora-experts": ({"lora": {"rank": 3, "dora": True}}, 1e-5, [EXPERT]),
    "dora": ({"lora": {"rank": 3, "dora": True}}, 1e-5, [(1, 2, 1, 2)]),
    "new-tokens": ({"lora": {"rank": 3}, "new_tokens": ["<a>", "<b>"]}, 1e-5, [(1, 2, 1, 2), PIPELINE]),
    "last-layer": ({"lora": {"rank": 3, "targets": ["layers.1.mlp.up_proj"]}}, 1e-5, [(1, 2, 1, 1, 2)]),
    "dpo": ({"dpo": {"sft_weight": 0.2}}, 1e-5, [(1, 2, 1, 2), (1, 1, 2, 2), (2, 1, 2, 1), (1, 4, 1, 1), PIPELINE]),
    "ipo-lora": ({"dpo": {"loss": "ipo"}, "lora": {"rank": 3, "dropout": 0.1}}, 1e-5, [(1, 2, 2, 1), (2, 1, 1, 2)]),
    "retain": ({"retain": 0.7}, 1e-5, [(2, 2, 1, 1), (1, 1, 2, 2)]),
    "retain-experts": ({"retain": 0.7, "load_balance": 0.5}, 1e-5, [EXPERT, PIPELINE]),
    "fp16": ({"precision": "fp16"}, 1e-2, [(2, 2, 1, 1), (1, 1, 2, 2), PIPELINE]),
}
NOT_LLAMA = {name: "mixtral" for name in RELATIVE if "expert" in name} | {"compiled-recurrent": "granite4-dense"}
ALONE = (1, 1, 1, 1)
EVERYTHING = CASES | {
    f"{name}{layout}": USUAL | {"layout": layout, "more": more, "family": NOT_LLAMA.get(name, "llama")}
    for name, (more, _, layouts) in RELATIVE.items()
    for layout in (ALONE, *layouts)
}
# Each other family, with LoRA or without, is held against one process; `test_families` holds that against transformers.
OTHERS = [family for family in tiny.FAMILIES if family not in (*matrix.OPTIONS["family"], *tiny.KINDS)]
LORA_OF = {family: [None, {"rank": 3}][number % 2] for number, family in enumerate(OTHERS)}
LORA_OF["qwen3.5-vl"] = {"rank": 3}  # its language model is tested with all weights as `qwen3.5`
FAMILIES = list(LORA_OF.items())
EVERYTHING |= {
    f"{family}{lora}{layout}": USUAL
    | {"layout": layout, "family": family, "lora": lora, "tied": family in ("gpt2", "mpt")}
    | {"more": {"load_balance": 0.5} if family in ("mixtral", "qwen3-moe") else {}}
    for family, lora in FAMILIES
    for layout in (ALONE, (1, 2, 1, 2))
}
# So is each kind of layer, in every pair of these.
TRAINED = {
    "all": {},
    "dropout": {"lora": {"rank": 3, "dropout": 0.1}},
    "nf4": {"lora": {"rank": 3, "quantize": "nf4"}},
}
DENSE = ("gemma4", "lfm2")
KINDS = {
    "-".join(map(str, case.values())): case
    for case in matrix.every_pair(
        {
            "family": tiny.KINDS,
            "layout": [(1, 2, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2), PIPELINE, EXPERT],
            "trained": list(TRAINED),
            "recompute": ["none", "selective", "full"],
        },
        is_allowed=lambda case: case["layout"] != EXPERT or case["family"] not in DENSE,
    )
    + matrix.every_pair(
        {
            "family": ["mixtral", "deepseek-v3"],
            "layout": matrix.EXPERT_LAYOUTS,
            "trained": list(TRAINED),
            "recompute": ["none", "selective", "full"],
            "micro_tokens": [24, 4096],
        }
    )
    + matrix.every_pair(
        {
            "family": ["deepseek-v3-mtp", "qwen4-moe-mtp"],
            "layout": [(1, 2, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2), PIPELINE, EXPERT],
            "trained": list(TRAINED),
            "recompute": ["none", "selective", "full"],
        }
    )
    + [
        {"family": family, "layout": layout, "trained": "all", "recompute": "none"}
        for family, layout in [
            ("qwen3.5-moe", (1, 1, 2, 2)),
            ("nemotron-h", (1, 1, 2, 2)),
            ("gemma4", (1, 1, 1, 1, 2, 1, 2)),  # keys and per-layer inputs go through stages that don't use them
            ("mixtral", (1, 4, 1, 1, 2, 2)),  # pipeline, expert and sharded together
        ]
    ]
}
for name, case in KINDS.items():
    balanced = {"load_balance": 0.5} if case["trained"] == "all" and case["family"] not in DENSE else {}
    EVERYTHING[name] = USUAL | case | {"more": TRAINED[case["trained"]] | balanced}
    EVERYTHING[f"{case['family']}-{case['trained']}"] = EVERYTHING[name] | {
        "layout": ALONE,
        "recompute": "none",
        "micro_tokens": 64,
    }
EVERYTHING |= {
    f"fp8-{mode}": USUAL | {"layout": (1, 2, 1, 1), "recompute": mode, "more": {"precision": "fp8"}}
    for mode in ("none", "selective", "full")
}
# Scales follow the cut, so FP8 in one layout is no reference for another. These are held against fp32.
FP8 = {"fp8": ((1, 1, 2, 2), None), "fp8_rowwise": ((1, 2, 1, 2), {"rank": 3})}
EVERYTHING |= {
    f"{precision}{where}": USUAL
    | {"layout": where, "lora": lora, "more": {} if where == ALONE else {"precision": precision}}
    for precision, (layout, lora) in FP8.items()
    for where in (ALONE, layout)
}

# So is `qat`, on models whose projections it rounds, and tensor parallelism can still divide.
QAT_SIZES = {"hidden_size": 64, "intermediate_size": 256}
QAT_TRAINED = {"all": {}, "lora": {"lora": {"rank": 3}, "new_tokens": ["<a>"]}}
QAT_LAYOUTS = [(1, 2, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2), PIPELINE, EXPERT]
QAT_OPTIONS = {"layout": QAT_LAYOUTS, "trained": list(QAT_TRAINED), "qat": ["q4_0", "int4"]}
QAT_OPTIONS |= {"recompute": ["none", "selective", "full"], "keeps_rounded": [False, True]}
QAT_WAYS = matrix.every_pair(QAT_OPTIONS) + [
    {"layout": layout, "trained": trained, "qat": "q4_0", "recompute": recompute, "keeps_rounded": keeps, **more}
    for layout, trained, recompute, keeps, more in [
        ((1, 2, 1, 2), "lora", "selective", True, {"compile": True}),
        ((1, 2, 1, 1), "all", "full", False, {"compile": True}),
        ((1, 4, 1, 1, 1, 2), "lora", "full", True, {"memory.mlp_chunk": 8}),
    ]
]
QAT = {}  # each case's name, with that of the one process that it is held against
for way in QAT_WAYS:
    more = QAT_TRAINED[way["trained"]] | {"qat": way["qat"]}
    family = "mixtral" if ParallelDims(*way["layout"]).expert > 1 else "llama"
    usual = USUAL | {"family": family, "tied": way["qat"] == "q4_0", "sizes": QAT_SIZES, "micro_tokens": 24}
    name = "-".join(map(str, way.values()))
    QAT[name] = f"{family}-{way['qat']}-{way['trained']}"
    options = {key: way[key] for key in ("keeps_rounded", "compile", "memory.mlp_chunk") if key in way}
    EVERYTHING[name] = usual | way | {"more": more | options}
    EVERYTHING[QAT[name]] = usual | {"layout": ALONE, "more": more}

# Each of these is held against the same case in one process, where nothing overlaps.
OVERLAPS = {
    f"dropout{ALONE}": {"layout": (1, 2, 1, 2), "recompute": "selective"},
    f"offload-chunks{ALONE}": {"layout": (1, 1, 1, 2)},
    f"compiled{ALONE}": {"layout": (1, 1, 1, 2)},
    "gemma4-nf4": {"layout": (1, 1, 1, 2, 2)},
    "deepseek-v3-all": {"layout": (1, 1, 2, 2, 1, 2), "recompute": "full"},
    "qwen3.5-moe-dropout": {"layout": EXPERT, "recompute": "selective"},
}
for name, changes in OVERLAPS.items():
    more = EVERYTHING[name]["more"] | {"parallel.overlap": True}
    EVERYTHING[f"overlapping-{name}"] = EVERYTHING[name] | changes | {"more": more}
# Weights that shards divide unevenly, and experts that have shards of their own.
FP8_GATHERS = {"llama-odd": (1, 2, 1, 2), "mixtral": (1, 4, 1, 1, 1, 2)}
EVERYTHING |= {
    f"{family}-gathers-fp8={gathers}": USUAL
    | {"layout": layout, "family": family, "micro_tokens": 4096}
    | {"more": {"precision": "fp8", "gathers_fp8": gathers}}
    for family, layout in FP8_GATHERS.items()
    for gathers in (False, True)
}


def folder_of(models, case):
    """Gemma 4's norm magnifies rounding in narrow inputs, and four stages need three layers."""
    changes = {"hidden_size_per_layer_input": 48} if case["family"] == "gemma4" else {}
    if case["family"] in matrix.OPTIONS["family"] and ParallelDims(*case["layout"]).stages > 3:
        changes = {"num_hidden_layers": 3}
    return models(case["family"], tie_word_embeddings=case["tied"], **changes, **case.get("sizes", {}))


@pytest.fixture(scope="module")
def results(models, tmp_path_factory):
    def settings(case):
        return {
            "model": str(folder_of(models, case)),
            "lora": case["lora"],
            "data.max_length": 64,
            "memory.recompute": case["recompute"],
            "batch": {"micro_tokens": case["micro_tokens"], "share_prefixes": case["share"]},
            "optimizer": {"eps": 1e-3, "clip": 0.5},
            "precision": "fp32",
        } | case.get("more", {})

    @cache
    def launch(ranks):
        cases = {name: (c["layout"], settings(c)) for name, c in EVERYTHING.items() if ranks_of(c["layout"]) == ranks}
        return matrix.launch(tmp_path_factory.mktemp("matrix"), ranks, cases)

    def results(name):
        ranks, done = launch(ranks_of(EVERYTHING[name]["layout"]))
        assert done.returncode == 0, done.stderr[-12000:]
        return [rank[name] for rank in ranks]

    return results


def assert_close(parts_by_rank, expected, tolerance):
    assert {
        name: error for name, error in errors(whole(parts_by_rank), expected).items() if not error <= tolerance
    } == {}


@pytest.mark.parametrize("name", CASES)
def test_a_layout_gives_the_plain_gradient_and_weights(results, models, name):
    case, ranks = CASES[name], results(name)
    model = theirs(folder_of(models, case), None, case["lora"] and Lora(**case["lora"]))
    weights = {plain_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
    for key, values in matrix.moved_adapters({key: weight.shape for key, weight in weights.items()}).items():
        weights[key].data.copy_(values)
    optimizer = torch.optim.AdamW(weights.values(), matrix.LR, eps=1e-3, weight_decay=0)
    for index, step in enumerate(matrix.steps()):
        loss, gradients = their_gradient(model, step.examples)
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.5).item()
        optimizer.step()
        found = [rank["steps"][index] for rank in ranks]
        assert [(own["loss"], own["norm"]) for own in found] == [pytest.approx((loss, norm), rel=1e-5)] * len(ranks)
        assert_close([own["gradients"] for own in found], gradients, 1e-5)
    assert_close([rank["weights"] for rank in ranks], {key: weight.detach() for key, weight in weights.items()}, 1e-5)


@pytest.mark.parametrize(
    ("name", "layout"), [(name, one) for name, (*_, layouts) in RELATIVE.items() for one in layouts]
)
def test_a_layout_gives_one_processs_gradient(results, name, layout):
    (alone,), ranks = results(f"{name}{ALONE}"), results(f"{name}{layout}")
    for index, step in enumerate(alone["steps"]):
        assert ranks[0]["steps"][index]["loss"] == pytest.approx(step["loss"], rel=RELATIVE[name][1])
        assert_close(
            [rank["steps"][index]["gradients"] for rank in ranks], whole([step["gradients"]]), RELATIVE[name][1]
        )


@pytest.mark.parametrize(("family", "lora"), FAMILIES)
def test_every_family_shards_and_splits(results, family, lora):
    (alone,), ranks = results(f"{family}{lora}{ALONE}"), results(f"{family}{lora}{(1, 2, 1, 2)}")
    for index, step in enumerate(alone["steps"]):
        assert_close([rank["steps"][index]["gradients"] for rank in ranks], whole([step["gradients"]]), 1e-5)


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_layer_with_every_option_gives_one_processs_gradient(results, name):
    (alone,), ranks = results(f"{KINDS[name]['family']}-{KINDS[name]['trained']}"), results(name)
    for index, step in enumerate(alone["steps"]):
        assert_close([rank["steps"][index]["gradients"] for rank in ranks], whole([step["gradients"]]), 1e-5)
        found = [rank["steps"][index] for rank in ranks]
        assert {(name, *bias) for own in found for name, bias in own["biases"].items()} == {
            (name, *bias) for name, bias in step["biases"].items()
        }
        assert step["loads"] is None or all(own["loads"].tolist() == step["loads"].tolist() for own in found)


@pytest.mark.parametrize("name", QAT)
def test_qat_with_every_option_gives_one_processs_gradient(results, name):
    """Only the first step is compared: after an update, a weight's last bit may decide which way it is rounded."""
    (alone,), ranks = results(QAT[name]), results(name)
    assert_close([rank["steps"][0]["gradients"] for rank in ranks], whole([alone["steps"][0]["gradients"]]), 1e-5)


@pytest.mark.parametrize("name", OVERLAPS)
def test_overlapping_gives_one_processs_gradient(results, name):
    (alone,), ranks = results(name), results(f"overlapping-{name}")
    for index, step in enumerate(alone["steps"]):
        assert_close([rank["steps"][index]["gradients"] for rank in ranks], whole([step["gradients"]]), 1e-5)


@pytest.mark.parametrize("family", FP8_GATHERS)
def test_gathering_in_fp8_changes_no_bit_of_the_gradients_or_the_weights(results, family):
    def gradients_and_weights(gathers):
        ranks = results(f"{family}-gathers-fp8={gathers}")
        gradients = [whole([rank["steps"][index]["gradients"] for rank in ranks]) for index in range(3)]
        return gradients, whole([rank["weights"] for rank in ranks])

    torch.testing.assert_close(gradients_and_weights(True), gradients_and_weights(False), atol=0, rtol=0)


@pytest.mark.parametrize("precision", FP8)
def test_fp8_is_as_near_fp32_in_a_layout_as_on_one_device(results, precision):
    (exact,), ranks = results(f"{precision}{ALONE}"), results(f"{precision}{FP8[precision][0]}")
    found = whole([rank["steps"][0]["gradients"] for rank in ranks])
    assert_same_but_for_fp8(found, whole([exact["steps"][0]["gradients"]]))


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_sampler_gives_the_training_passs_log_probs_with_every_option(results, ranks):
    for name, case in EVERYTHING.items():
        if ranks_of(case["layout"]) == ranks and (found := results(name)[0]["samples"])["trained"]:
            tolerance = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 0.1}.get(
                case.get("more", {}).get("precision", "fp32"), 0.5
            )
            assert found["sampled"] == pytest.approx(found["trained"], abs=tolerance), name


def test_every_layout_gives_one_processs_samples(results):
    exact = {name: layouts for name, (_, tolerance, layouts) in RELATIVE.items() if tolerance == 1e-5}
    pairs = [(f"{name}{ALONE}", f"{name}{layout}") for name, layouts in exact.items() for layout in layouts]
    pairs += [(f"{case['family']}-{case['trained']}", name) for name, case in KINDS.items()]
    for alone, name in pairs:
        assert results(name)[0]["samples"]["tokens"] == results(alone)[0]["samples"]["tokens"], name


def test_sharded_fp8_gives_the_same_gradient_under_any_recomputation(results):
    found = [
        whole([rank["steps"][0]["gradients"] for rank in results(f"fp8-{mode}")])
        for mode in ("none", "selective", "full")
    ]
    torch.testing.assert_close(found[1:], found[:1] * 2, atol=0, rtol=0)


def test_without_sharing_every_layout_counts_the_same_flops(results, models):
    by_model = {}
    for name, case in CASES.items():
        if not case["share"]:
            flops = [round(step["flops"] * 1e12) for step in results(name)[0]["steps"]]
            by_model.setdefault((folder_of(models, case | {"tied": False}), bool(case["lora"])), []).append(flops)
    assert max(map(len, by_model.values())) > 1
    assert all(flops == found[0] for found in by_model.values() for flops in found)


def test_two_shards_each_hold_half(results):
    ranks = results("sharded-lora-with-recomputation")
    held = [sum(values.numel() for _, values in rank["weights"].values()) for rank in ranks]
    assert max(held) <= 0.6 * sum(tensor.numel() for tensor in whole([rank["weights"] for rank in ranks]).values())


def test_context_ranks_get_the_same_attention_work():
    work = (assign_nodes_to_ranks(10_000, 4, 2) + 1).sum(1)
    assert work.max() == work.min()
