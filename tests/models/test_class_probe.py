"""The chunked loss and NF4 for models that train through their transformers class, and the probe that allows them."""

import numpy as np
import pytest
import tiny
import torch
from reference import assert_same, example, our_gradient, ours, random_examples, their_gradient, theirs
from transformers import Starcoder2ForCausalLM

import sapwood
from sapwood._data.batching.packer import ForestPacker
from sapwood._models.causal_lm import Feature
from sapwood._models.files.pretrained import find_pretrained
from sapwood._models.hf.probe import HeadForm, probe_class

EXAMPLES = random_examples(np.random.default_rng(0), 6, tiny.VOCABULARY)
# What each class does to its head's output. Phi's head has a bias.
HEADS = {
    "starcoder2": ({}, HeadForm(1.0, 0.0)),
    "cohere": ({"logit_scale": 0.25}, HeadForm(0.25, 0.0)),
    "vaultgemma": ({"head_dim": 8, "final_logit_softcapping": 2.0}, HeadForm(1.0, 2.0)),
    "phi": ({}, None),
}


@pytest.mark.parametrize("family", HEADS)
def test_a_class_gets_the_chunked_loss_if_that_gives_its_own_gradient(models, family):
    changes, form = HEADS[family]
    folder = models(family, **changes)
    assert probe_class(find_pretrained(str(folder))).head == form
    model = ours(folder)
    assert model.supports(Feature.CHUNKED_LOSS) == bool(form)
    assert_same(our_gradient(model, EXAMPLES, share=False), their_gradient(theirs(folder), EXAMPLES), 1e-5)

    inputs = model.prepare_inputs(ForestPacker(99).forests([example([4, 5, 6])])[0])
    logits = model.logits(model.run_layers(model.embed(inputs), inputs).hidden)
    torch.testing.assert_close(logits, theirs(folder)(torch.tensor([[4, 5]])).logits)


def test_a_class_that_changes_its_logits_in_an_unknown_way_keeps_its_own_loss(models, monkeypatch):
    forward = Starcoder2ForCausalLM.forward

    def with_bent_logits(self, input_ids, use_cache):
        output = forward(self, input_ids, use_cache=use_cache)
        output.logits = output.logits + output.logits.sin()
        return output

    monkeypatch.setattr(Starcoder2ForCausalLM, "forward", with_bent_logits)
    folder = models("starcoder2")
    model = ours(folder)
    assert not model.supports(Feature.CHUNKED_LOSS)
    assert_same(our_gradient(model, EXAMPLES, share=False), their_gradient(theirs(folder), EXAMPLES), 1e-5)


@pytest.mark.parametrize("family", tiny.slow_but(["starcoder2", "phi", "granitemoe"], "starcoder2"))
def test_a_class_trains_on_nf4_weights(job, models, family):
    job |= {"model": models(family, hidden_size=64, intermediate_size=128), "lora.rank": 2, "steps": 1}
    plain = sapwood.train(job, output=job["output"] + "-plain")
    job |= {"lora.quantize": "nf4"}
    assert sapwood.plan(job)["path"].startswith("transformers")
    assert sapwood.verify(job)["ok"]
    assert 1e-5 < abs(sapwood.train(job)["loss"] / plain["loss"] - 1) < 0.05


def test_a_family_that_the_installed_transformers_lacks_says_so(job, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "qwen4"}')
    monkeypatch.setattr("transformers.CONFIG_MAPPING", {})
    with pytest.raises(sapwood.Refused, match=r"qwen4, is newer than transformers \d.*pip install --upgrade"):
        sapwood.plan(job, model=tmp_path)
