"""transformers 5.17 calls fla-core's kernels wherever it is installed, though they can't take a CPU's tensors."""

import inspect
import sys
from types import SimpleNamespace

import torch
from torch._subclasses import FakeTensorMode
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

import sapwood


def test_verify_keeps_its_plain_reference_where_fla_is_installed(job, models, monkeypatch):
    def kernel(q, k, v, g, beta):
        assert not q.is_cpu, "Triton can't read a CPU's tensor"
        return "fla's result"

    folder = models("qwen3.5")
    for module in "fla", "fla.ops.gated_delta_rule":
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(chunk_gated_delta_rule=kernel))
    function = modeling_qwen3_5.torch_chunk_gated_delta_rule
    if isinstance(function, torch.nn.Module):  # as the `kernels` package wraps it
        function = inspect.getclosurevars(function.forward).nonlocals["func"]
    plain = inspect.unwrap(function)
    as_imported = use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")(plain)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", as_imported)

    assert sapwood.verify(job, model=folder)["ok"]
    with FakeTensorMode():
        on_a_gpu = [torch.empty(1, device="cuda")] * 5
    assert modeling_qwen3_5.torch_chunk_gated_delta_rule(*on_a_gpu) == "fla's result"
