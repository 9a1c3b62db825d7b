"""Options change speed and memory, never the gradient."""

import copy

import numpy as np
import prepared
import pytest
import tiny
import torch
from reference import assert_same, errors, example, our_gradient, ours, random_examples, their_gradient, theirs
from torch.utils.flop_counter import FlopCounterMode

from sapwood._config.schema import Lora
from sapwood._data.batching.packer import ForestPacker
from sapwood._kernels import cpu, tiled, tiling
from sapwood._kernels.logprobs import HeadConfig


@pytest.mark.parametrize("family", tiny.slow_but(tiny.FAMILIES, "llama", "gemma4", "granite4"))
def test_logits_match_transformers(models, family):
    """The log-prob of every token of the vocabulary, after one context."""
    context = np.random.default_rng(0).integers(0, tiny.VOCABULARY, 30).tolist()
    examples = [example([*context, token], [0] * 30 + [1]) for token in range(tiny.VOCABULARY)]
    (forest,) = ForestPacker(10**6).forests(examples)
    with torch.no_grad():
        expected = theirs(models(family))(torch.tensor([context])).logits[0, -1].log_softmax(0)
        decoder = ours(models(family))
        found = decoder(decoder.prepare_inputs(forest)).log_probs
    torch.testing.assert_close(found, expected[forest.target_tokens], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("threads", [3, 8])
def test_attention_cut_for_more_threads_gives_the_plain_gradient(model, monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    examples = random_examples(np.random.default_rng(threads), 24, tiny.VOCABULARY)
    assert_same(our_gradient(ours(model), examples), their_gradient(theirs(model), examples), 2e-5)


@pytest.mark.parametrize("seed", tiny.slow_but(range(24), *range(6)))
def test_random_forests_give_the_plain_gradient(models, monkeypatch, seed):
    generator = np.random.default_rng(seed)
    folder = models(["llama", "llama3", "llama-biased", "mistral", "qwen2", "qwen3"][seed % 6])
    lora = [None, Lora(rank=4), Lora(rank=2, alpha=7, targets=("v_proj", "down_proj"))][generator.integers(3)]
    monkeypatch.setattr(tiling, "TILE", int(generator.choice([4, 16, 128])))
    if generator.random() < 0.5:  # as on any device but a CPU
        monkeypatch.setattr(tiled, "_has_cpu_kernel", lambda _: False)
        monkeypatch.setattr(cpu, "takes", lambda _: False)
    examples, head = random_examples(generator, 12, tiny.VOCABULARY), HeadConfig(chunk=int(generator.choice([7, 512])))
    expected = their_gradient(theirs(folder, ours(folder, lora), lora), examples)
    for budget, share, weighted, prunes in (10**6, True, True, True), (30, True, False, False), (1, False, True, True):
        model = ours(folder, lora, head=head)
        if not prunes:
            model.prunes_last_block = lambda *_: False
        assert_same(our_gradient(model, examples, budget, share, weighted), expected, 2e-5)


def test_the_layers_can_be_run_a_range_at_a_time(model):
    decoder = ours(model)
    inputs = decoder.prepare_inputs(ForestPacker(99).forests([example([1, 2, 3, 4], [0, 0, 1, 1])])[0])
    carry = decoder.embed(inputs)
    for layers in range(1), range(1, 2):
        carry = decoder.run_layers(carry, inputs, layers)
    expected = theirs(model)(torch.tensor([[1, 2, 3]])).logits[0].log_softmax(1)[[1, 2], [3, 4]]
    torch.testing.assert_close(decoder.run_head(carry, inputs, None).log_probs, expected)


def test_a_child_that_is_replaced_as_in_any_module_is_the_one_that_runs(model):
    decoder, calls = ours(model), []
    mlp = decoder.get_submodule("model.layers.0.mlp")
    mlp.down_proj = copy.deepcopy(mlp.down_proj)
    mlp.down_proj.register_forward_hook(lambda *_: calls.append(1))
    _, gradients = our_gradient(decoder, [example([1, 2, 3])])
    assert calls == [1] and gradients["model.layers.0.mlp.down_proj.weight"].any()


@pytest.mark.parametrize("row_multiple", [1, 128], ids=["eager", "padded-as-when-compiled"])
def test_a_forest_with_no_targets_or_no_nodes_gives_every_weight_a_zero_gradient(model, row_multiple):
    for examples in [], [example([1, 2, 3], [0, 0, 0])]:
        decoder = ours(model, row_multiple=row_multiple)
        decoder(decoder.prepare_inputs(ForestPacker(8).forests(examples)[0]), 1.0).loss.backward()
        assert all(weight.grad is not None and not weight.grad.any() for weight in decoder.parameters())


def test_dropout_depends_on_the_step_but_not_on_the_cut(model):
    decoder = ours(model, Lora(rank=4, dropout=0.3))
    examples = random_examples(np.random.default_rng(0), 10, tiny.VOCABULARY)
    whole = our_gradient(decoder, examples, dropout_seed=1)
    assert_same(our_gradient(decoder, examples, budget=1, share=False, dropout_seed=1), whole, 2e-5)
    assert min(errors(our_gradient(decoder, examples, dropout_seed=2)[1], whole[1]).values()) > 0.05


def test_dropout_is_inverted_dropout_on_the_adapters_input(model):
    projection = ours(model, Lora(rank=4, dropout=0.3)).get_submodule("model.layers.0.mlp.up_proj")
    x, noise = torch.randn(2000, 32, requires_grad=True), torch.randint(2**32, (2000,))
    kept = projection._adapter(x, noise).kept
    assert kept.float().mean(0).sub(0.7).abs().max() < 0.05
    assert (torch.corrcoef(kept.float().T) - torch.eye(32)).abs().max() < 0.1
    down, up = projection.lora_A.weight, projection.lora_B.weight
    plain = x @ projection.weight.T + 2 * (x * kept / 0.7) @ down.T @ up.T
    found, expected = (torch.autograd.grad(y.square().mean(), (x, down, up)) for y in (projection(x, noise), plain))
    torch.testing.assert_close(found, expected)


def test_bf16_stays_near_the_fp32_gradient(model):
    examples = random_examples(np.random.default_rng(0), 10, tiny.VOCABULARY)
    found = our_gradient(ours(model, dtype=torch.bfloat16), examples)
    assert_same(found, their_gradient(theirs(model), examples), 4e-2)
    assert {gradient.dtype for gradient in found[1].values()} == {torch.float32}


@pytest.mark.parametrize("lora", [None, Lora(rank=4), Lora(rank=4, targets=("down_proj",))])
def test_flops_are_what_pytorch_counts_plus_attention(models, lora):
    """The counter sees no attention, so that part is counted here by hand."""
    decoder = ours(models("mistral"), lora)
    examples = [example([1, 2, 3, 4, 5, 6, 7], [0, 0, 0, 1, 1, 1, 1]), example([1, 2, 3, 9, 9], [0, 0, 0, 1, 1])]
    (forest,) = ForestPacker(99).forests(examples)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        decoder(decoder.prepare_inputs(forest), 1.0).loss.backward()
    keys = (1 + 2 + 3 + 4 + 5 + 5 + 5) + (4 + 5)  # the window is five
    matmuls = 2 + 6 if lora and lora.targets == ("down_proj",) else 6 + 6  # two forward, four backward, each layer
    useful = counter.get_total_flops() + keys * matmuls * 2 * 32
    if lora and lora.targets == ("all",):  # three matmuls take a fused B, whose blocks off the diagonal are zero
        config, nodes, predicting = decoder.config, len(forest), len(set(forest.target_nodes))
        heads = config.heads_of(config.layers[0])
        useful -= 3 * 2 * (2 * nodes) * (2 * lora.rank) * (heads.queries + 2 * heads.keys) * heads.dim
        useful -= 3 * 2 * (nodes + predicting) * lora.rank * 2 * config.intermediate_size
    assert decoder.flops().of_forest(forest) == useful


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, Lora()], ids=["all", "lora"])
def test_smollm_gives_the_plain_gradient(smollm, chats, lora):
    examples = next(iter(prepared.batches(f"model={smollm}", f"data.train={chats}", "batch.examples=6"))).examples
    model = ours(smollm, lora)
    expected = their_gradient(theirs(smollm, model, lora), examples)
    for budget, share, weighted in (4096, True, True), (4096, False, False), (100, True, False), (1, False, True):
        assert_same(our_gradient(model, examples, budget, share, weighted), expected, 2e-4)
