"""Multi-token prediction layers: their gradient, their effect on nothing else, their export, and their drafts."""

import shutil
from dataclasses import replace
from pathlib import Path

import drafting
import numpy as np
import pytest
import tiny
import torch
from peft import PeftModel
from reference import as_held, assert_same, ours, random_examples, theirs
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

import sapwood
from sapwood._data.batching.packer import ForestPacker
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._inference.generator import open_engine
from sapwood._inference.mtp_drafts import MTPDrafter
from sapwood._inference.replies import Request, SamplingParams, StopCriteria
from sapwood._kernels.sampling import Distribution
from sapwood._plan.plan import SamplingPlan

EXAMPLES = random_examples(np.random.default_rng(0), 12, tiny.VOCABULARY)


def their_models(folder):
    """Returns transformers' model, and its own MTP model, which it loads from the same files."""
    model = theirs(folder)
    config = model.config.get_text_config()
    config.num_mtp_layers = 1
    if "qwen3_5" in config.model_type:
        config.mtp_layer_types = ["full_attention"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{config.num_hidden_layers}\."]
    return model, MtpModel.from_pretrained(model).eval()


def their_mtp_logits(model, mtp, tokens):
    """Returns the layer's logits at each token but the first."""
    ids = torch.tensor(np.array(tokens, np.int64))[None]
    outputs = []
    decoder = model.get_decoder()
    source = decoder.layers[-1] if hasattr(decoder, "hyper_connection_mixer") else decoder.norm
    with torch.no_grad(), source.register_forward_hook(lambda _, __, output: outputs.append(output)):
        model(input_ids=ids, use_cache=False)
    positions = torch.arange(1, len(tokens))[None]
    if "qwen" in model.config.model_type:
        positions = positions[None]
    return mtp.shared_head(mtp.forward_layer(0, outputs[0][:, :-1], positions, None, input_ids=ids[:, 1:]))[0]


@pytest.mark.parametrize("family", ["deepseek-v3", "glm4-moe", "qwen3.5", "qwen4-moe"])
def test_a_branching_forest_gives_the_gradient_of_transformers_mtp_layer_and_no_other(models, family):
    folder = models(f"{family}-mtp")
    model = ours(folder, mtp=True)
    losses = []
    for forest in ForestPacker(10**6).forests(EXAMPLES):
        model(replace(model.prepare_inputs(forest), add_mtp_loss=losses.append))
    sum(losses).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    main, mtp = their_models(folder)
    expected_loss = 0
    for tokens, is_target in (sequence for example in EXAMPLES for sequence in example.sequences()):
        if len(tokens) > 2:
            logits = their_mtp_logits(main, mtp, tokens)[:-1][is_target[2:]]
            labels = torch.tensor(tokens[2:][is_target[2:]].astype(np.int64))
            expected_loss += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    expected_loss.backward()
    prefix = model.config.block_prefix(len(model.config.main_layers))
    expected = {}
    for name, weight in mtp.layers[0].named_parameters():
        if weight.grad is not None:
            expected |= as_held(family, prefix + name.removeprefix("mtp_block."), weight.grad)
    assert_same((sum(losses).item(), gradients), (expected_loss.item(), expected), 1e-5)


def tensors_of(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["all", "lora"])
@pytest.mark.parametrize("family", tiny.slow_but(drafting.FAMILIES, "deepseek-v3"))
def test_it_trains_by_default_and_the_model_ends_as_it_would_without(job, models, family, lora):
    job |= {"model": models(f"{family}-mtp"), "lora": lora, "steps": 3, "optimizer.clip": 0.01, "export.dtype": "fp32"}
    result = sapwood.train(job)
    plain = sapwood.train(job, mtp=False, output=job["output"] + "-plain")
    base = tensors_of(job["model"])
    trained = tensors_of(result["model"])
    without = tensors_of(plain["model"])
    assert trained.keys() == without.keys() == base.keys()

    of_mtp = base.keys() - tensors_of(drafting.without_mtp(models, family)).keys()
    own = base.keys() - of_mtp
    torch.testing.assert_close(
        {name: trained[name] for name in own}, {name: without[name] for name in own}, atol=2e-5, rtol=0
    )
    assert result["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-4)
    table_copies = {name for name in of_mtp if name.endswith(("embed_tokens.weight", "head.weight"))}
    assert all(torch.equal(base[name], without[name]) for name in of_mtp - table_copies)
    projections = [
        name for name in of_mtp if name.endswith(("o_proj.weight", "eh_proj.weight", "fc.weight", "fc_hidden.weight"))
    ]
    assert len(projections) == 2 and not any(torch.equal(base[name], trained[name]) for name in projections)
    assert "mtp_loss" in result and "mtp_loss" not in plain
    if table_copies:
        assert torch.equal(trained["model.layers.2.embed_tokens.weight"], trained["model.embed_tokens.weight"])
        assert torch.equal(trained["model.layers.2.shared_head.head.weight"], trained["lm_head.weight"])
    assert sapwood.verify(job)["ok"]

    if lora:  # the adapter is PEFT's as ever, and holds enough to export the layer again
        adapted = PeftModel.from_pretrained(theirs(job["model"]), result["adapter"]).merge_and_unload()
        torch.testing.assert_close(adapted.state_dict(), theirs(result["model"]).state_dict())
        shutil.rmtree(Path(job["output"], "checkpoints"))
        again = sapwood.export(job["output"], format="hf", to=job["output"] + "-again")
        torch.testing.assert_close(tensors_of(again), trained, atol=0, rtol=0)


def test_its_experts_train_whatever_lora_targets_and_its_adapter_goes_on(job, models):
    job |= {"model": models("deepseek-v3-mtp"), "steps": 1, "export.dtype": "fp32"}
    first = sapwood.train(job, lora={"rank": 2, "targets": ["o_proj"]})
    second = sapwood.train(job, {"optimizer.lr": 1e-9}, model=first["adapter"], lora={}, output=job["output"] + "-on")
    trained = tensors_of(first["model"])
    expert = "model.layers.2.mlp.experts.{}.down_proj.weight"
    base = tensors_of(job["model"])
    assert any(not torch.equal(trained[expert.format(number)], base[expert.format(number)]) for number in range(8))
    torch.testing.assert_close(tensors_of(second["model"]), trained)


def test_a_checkpoint_that_has_dropped_the_layer_trains_without_it(job, models):
    assert "mtp_loss" not in sapwood.train(job, model=models("deepseek-v3", num_nextn_predict_layers=1), steps=1)


def test_a_run_of_the_first_format_goes_on_without_it(job, models):
    job |= {"model": models("deepseek-v3-mtp"), "schedule": {"name": "constant", "warmup": 0}}
    sapwood.train(job, mtp=False, steps=1)
    tiny.as_format_1(Path(job["output"]), split="content")
    assert "mtp_loss" not in sapwood.train(job, steps=2)


def replies_of(model, pass_overhead, **plan):
    engine = open_engine(model, SamplingPlan(rows=8, bytes=2**30, micro_tokens=16, pass_overhead=pass_overhead, **plan))
    params = SamplingParams(StopCriteria(Tokenizer(tiny.tokenizer())), Distribution(1.0), samples=2)
    prompts = [list(range(3, 3 + length)) for length in (1, 5, 40)]
    replies = [reply for row, prompt in enumerate(prompts) for reply in engine.add(Request(prompt, 12, row), params)]
    while engine.has_work:
        engine.step()
    return [reply.tokens for reply in replies]


@pytest.mark.parametrize("family", ["deepseek-v3", "qwen3.5", "qwen4-moe"])
def test_the_engine_drafts_what_transformers_layer_predicts_and_samples_as_it_does_without(models, monkeypatch, family):
    folder = models(f"{family}-mtp")
    drafted = []
    draft = MTPDrafter.drafts

    def recording(self, model, sequences):
        tokens = draft(self, model, sequences)
        drafted.extend((list(sequence.tokens), token) for sequence, token in zip(sequences, tokens, strict=True))
        return tokens

    monkeypatch.setattr(MTPDrafter, "drafts", recording)
    monkeypatch.setattr(MTPDrafter, "chance", 1.0)  # random weights would soon be given up on
    monkeypatch.setattr("sapwood._inference.drafts._longest_match", lambda _: None)
    model = ours(folder, mtp=True)
    assert replies_of(model, pass_overhead=1e6) == replies_of(ours(folder), pass_overhead=0)
    main, mtp = their_models(folder)
    assert len(drafted) > 30
    with torch.no_grad():
        assert [token for _, token in drafted] == [
            their_mtp_logits(main, mtp, tokens)[-1].argmax() for tokens, _ in drafted
        ]
