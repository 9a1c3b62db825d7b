"""Tiny checkpoints that hold a multi-token prediction (MTP) layer, in each family's published layout."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

# What gives each family one more layer, of the MTP layer's kind; and what its config says of that layer.
HYBRID = {"num_hidden_layers": 6, "layer_types": ["linear_attention", "full_attention"] * 3}
FAMILIES = {
    "deepseek-v3": ({"num_hidden_layers": 3}, {"num_nextn_predict_layers": 1}),
    "glm4-moe": ({"num_hidden_layers": 3}, {"num_nextn_predict_layers": 1}),
    "qwen3.5": (HYBRID, {"mtp_num_hidden_layers": 1}),
    "qwen3.5-moe-vl": (HYBRID, {"mtp_num_hidden_layers": 1}),
    "qwen4-moe": (HYBRID, {"mtp_num_hidden_layers": 1}),
    "nemotron-h": ({"hybrid_override_pattern": "M*E"}, {"num_nextn_predict_layers": 1}),
}


def without_mtp(models, family):
    """Returns the model's own folder. A hybrid ends in attention, where transformers looks for a norm's class."""
    if family.startswith("qwen"):
        return models(family, num_hidden_layers=4, layer_types=HYBRID["layer_types"][:4])
    return models(family)


def with_stacked_experts(tensors, prefix):
    """Returns a layer's tensors with those of all its experts in two, as transformers wants Qwen4's MTP layer's."""

    def stack(role):
        return torch.stack([tensors[f"{prefix}{expert}.{role}.weight"] for expert in range(6)])

    others = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    gate_and_up = torch.cat([stack("gate_proj"), stack("up_proj")], dim=1)
    return others | {f"{prefix}gate_up_proj": gate_and_up, f"{prefix}down_proj": stack("down_proj")}


def save_with_mtp(models, family, folder):
    """Copies a tiny model to `folder`, and gives it the last layer of a deeper one as its MTP layer."""
    deeper, declared = FAMILIES[family]
    shutil.copytree(without_mtp(models, family), folder)
    tensors = load_file(folder / "model.safetensors")
    donor = load_file(models(family, **deeper) / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    size = config.get("text_config", config)["hidden_size"]
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape, mean=0.0):
        return mean + 0.1 * torch.randn(*shape, generator=generator)

    def layer(number, prefix):
        mark = f"layers.{number}."
        return {prefix + name.partition(mark)[2]: tensor for name, tensor in donor.items() if mark in name}

    if family == "nemotron-h":
        tensors |= layer(1, "mtp.layers.0.") | layer(2, "mtp.layers.1.")
        tensors |= {
            f"mtp.layers.{name}.weight": drawn(size, mean=1) for name in ("0.enorm", "0.hnorm", "1.final_layernorm")
        }
        tensors["mtp.layers.0.eh_proj.weight"] = drawn(size, 2 * size)
    elif family == "qwen4-moe":
        tensors |= with_stacked_experts(layer(5, "mtp.layers.0."), "mtp.layers.0.mlp.experts.")
        tensors |= {
            "mtp." + name.partition("language_model.")[2]: tensor.flip(0)
            for name, tensor in donor.items()
            if "hyper_connection_mixer" in name
        }
        tensors |= {"mtp.pre_fc_norm_embedding.weight": drawn(size), "mtp.pre_fc_norm_hidden.weight": drawn(3 * size)}
        tensors |= {"mtp.fc_embedding.weight": drawn(size, size), "mtp.fc_hidden.weight": drawn(size, size)}
    elif family.startswith("qwen"):
        tensors |= layer(5, "mtp.layers.0.") | {"mtp.fc.weight": drawn(size, 2 * size)}
        tensors |= {
            f"mtp.{name}.weight": drawn(size) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
    else:
        prefix = "model.layers.2."
        tensors |= layer(2, prefix) | {f"{prefix}eh_proj.weight": drawn(size, 2 * size)}
        tensors |= {f"{prefix}{name}.weight": drawn(size, mean=1) for name in ("enorm", "hnorm", "shared_head.norm")}
        tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    config.get("text_config", config).update(declared)
    (folder / "config.json").write_text(json.dumps(config))
