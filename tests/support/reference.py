"""The plain way to a gradient, with transformers and PEFT, and Sapwood's beside it."""

import re

import numpy as np
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

from sapwood._data.batching.packer import ForestPacker
from sapwood._data.examples import TARGET, Example
from sapwood._models.execution import Execution
from sapwood._models.files.pretrained import find_pretrained
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._models.weights.loading import load_weights


def example(tokens, is_target=None):
    flags = np.arange(len(tokens)) > 0 if is_target is None else np.array(is_target, bool)
    return Example(np.array(tokens, np.uint32) | flags.astype(np.uint32) * TARGET)


def random_examples(generator, count, vocabulary, longest=40):
    """With shared prefixes, duplicates, sequences that are prefixes of others, and one-token sequences."""
    sequences = [[2, *generator.integers(0, vocabulary, longest // 2).tolist()]]  # a padding token, in some models
    for _ in range(count - 1):
        relative, fresh = sequences[generator.integers(len(sequences))], generator.integers(0, vocabulary, longest)
        cut, more = generator.integers(1, len(relative) + 1), generator.integers(1, longest // 2)
        kinds = [relative, relative[:cut], relative[:1], fresh[:more].tolist(), relative[:cut] + fresh[:more].tolist()]
        sequences.append(kinds[min(generator.integers(8), 4)])
    flags = [[index == 1 or (index and generator.random() < 0.6) for index in range(len(s))] for s in sequences]
    return list(map(example, sequences, flags))


def ours(folder, lora=None, mtp=False, **execution):
    """With LoRA's B at random values: at zero, a broken backward pass would pass."""
    spec = ModelSpec(find_pretrained(str(folder)), lora, mtp=mtp)
    model = spec.build(Execution(**execution))
    load_weights(model, initial_weights(spec))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(0, 0.02, generator=generator)
    return model


def our_gradient(model, examples, budget=10**6, share=True, weighted=True, dropout_seed=None):
    model.zero_grad()
    scale, total = 1 / sum(example.targets for example in examples), 0.0
    for forest in ForestPacker(budget, share).forests(examples):
        scores = model(model.prepare_inputs(forest, dropout_seed), scale if weighted else None)
        loss = scores.loss if weighted else -scores.log_probs.sum() * scale
        loss.backward()
        total += loss.item()
    return total, {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}


def plain_name(name):
    return (
        name.removeprefix("base_model.model.")
        .replace(".default", "")
        .replace("magnitude_vector.weight", "magnitude_vector")
    )


def theirs(folder, like=None, lora=None):
    auto_class = tiny.auto_class(AutoConfig.from_pretrained(folder))
    model = auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    if lora:
        targets = "all-linear" if lora.targets == ("all",) else list(lora.targets)
        model = get_peft_model(
            model,
            LoraConfig(
                r=lora.rank,
                lora_alpha=lora.effective_alpha,
                target_modules=targets,
                use_dora=lora.dora,
                use_rslora=lora.rslora,
            ),
        )
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if weight.requires_grad and like:
                    weight.copy_(like.get_parameter(plain_name(name)))
    return model


def their_gradient(model, examples):
    """One sequence at a time."""
    model.zero_grad()
    count, total = sum(example.targets for example in examples), 0.0
    for tokens, is_target in (sequence for example in examples for sequence in example.sequences()):
        ids, trained = torch.tensor(tokens.astype(np.int64)), torch.tensor(is_target[1:])
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits[trained], ids[1:][trained], reduction="sum") / count
        loss.backward()
        total += loss.item()
    gradients = {plain_name(name): w.grad.clone() for name, w in model.named_parameters() if w.grad is not None}
    return total, dict(pair for name, one in gradients.items() for pair in as_held(model.config.model_type, name, one))


def as_held(kind, name, tensor):
    """transformers' experts are parameters where Sapwood's are modules, and two families keep gate and up apart."""
    name = name.replace("embed_out", "lm_head")
    name = re.sub(r"layers\.(\d+)\.ple\.ple_embedding\.", r"ngram_tables.\1.", name)
    if kind == "mixtral":
        name = name.replace(".mlp.", ".block_sparse_moe.").replace("down_proj", "w2")
    if ".experts." not in name or "lora_" in name:
        return [(name, tensor)]
    if name.endswith("_bias"):
        return [(name.replace("_bias", ".bias"), tensor)]
    if name.endswith("gate_up_proj") and kind in ("mixtral", "qwen3_moe"):
        halves = ("w1", "w3") if kind == "mixtral" else ("gate_proj", "up_proj")
        return [
            (f"{name.replace('gate_up_proj', half)}.weight", one)
            for half, one in zip(halves, tensor.chunk(2, 1), strict=True)
        ]
    return [(f"{name}.weight", tensor.mT if kind == "gpt_oss" else tensor)]


def errors(found, expected):
    """Each tensor's error relative to its own norm, floored at a thousandth of the whole."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * torch.stack([tensor.norm() for tensor in expected.values()]).norm()
    return {name: float((found[name] - tensor).norm() / max(tensor.norm(), floor)) for name, tensor in expected.items()}


def assert_same(found, expected, tolerance):
    """Each is a loss and its gradients."""
    assert abs(found[0] - expected[0]) <= tolerance * abs(expected[0])
    wrong = {name: error for name, error in errors(found[1], expected[1]).items() if not error <= tolerance}
    assert not wrong, wrong


def assert_same_but_for_fp8(found, expected):
    """Where no reference can round alike. Rounding turns each tensor, but its effect on their scales averages out."""
    assert found.keys() == expected.keys()
    scales = torch.stack([(found[name] * plain).sum() / plain.square().sum() for name, plain in expected.items()])
    cosines = torch.stack(
        [torch.cosine_similarity(found[name].flatten(), plain.flatten(), 0) for name, plain in expected.items()]
    )
    assert abs(scales.mean() - 1) < 0.03 and (scales - 1).abs().max() < 0.15 and cosines.min() > 0.95, (scales, cosines)
