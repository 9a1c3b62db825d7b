"""The plan takes fla-core's kernels only where its own source says that they work."""

import sys
from types import SimpleNamespace

import pytest
import torch

import sapwood
from sapwood._planner import hardware, recurrence


@pytest.fixture
def installed(monkeypatch):
    def install(triton, torch_version="2.11.0+cu130", has_fla=True):
        monkeypatch.setitem(sys.modules, "triton", triton and SimpleNamespace(__version__=triton))
        monkeypatch.setattr(recurrence, "torch", SimpleNamespace(__version__=torch_version))
        monkeypatch.setattr(recurrence, "find_spec", lambda _: has_fla)

    return install


@pytest.mark.parametrize(
    ("gpu", "triton", "torch_version", "uses_fla"),
    [
        *[(gpu, "3.6.0", "2.11.0", False) for gpu in ("H100", "H100-NVL", "H20", "GH200", "B200", "5090", "T4")],
        *[(gpu, "3.6.0", "2.11.0", True) for gpu in ("A100", "L40S", "MI300X")],
        ("H200", "3.7.0", "2.12.0", False),
        ("H200", "3.7.1", "2.11.0", True),
        ("B200", "3.10.0+git1234", "2.16.0", True),
        ("H100", None, "2.12.0+cpu", False),
        ("H100", None, "2.12.1+cpu", True),
    ],
)
def test_fla_needs_a_new_triton_on_hopper_and_blackwell(installed, gpu, triton, torch_version, uses_fla):
    installed(triton, torch_version)
    assert recurrence.choose_recurrence(hardware.described(gpu), "bf16").uses_fla == uses_fla


@pytest.mark.parametrize(("major", "hip", "uses_fla"), [(8, None, True), (9, None, False), (9, "7.0", True)])
def test_a_gpu_at_hand_is_known_by_its_capability_and_not_its_name(installed, monkeypatch, major, hip, uses_fla):
    """AMD's MI300 reports a major version of 9 too."""
    installed("3.6.0")
    monkeypatch.setattr(torch.version, "hip", hip)
    properties = SimpleNamespace(major=major, minor=0, gcnArchName="gfx942")
    gpu = hardware._with_cuda_facts(hardware.Hardware("New GPU", "cuda", 2**35, ()), properties)
    assert recurrence.choose_recurrence(gpu, "bf16").uses_fla == uses_fla


def test_the_plan_says_which_versions_work(installed, models, model):
    def choice(folder, gpu):
        return sapwood.plan({"model": str(folder)}, gpu=gpu)["choices"].get("recurrence")

    hybrid = models("qwen3.5")
    installed(None)
    assert choice(hybrid, "A100")["value"] == "fla-core"
    assert choice(hybrid, "H100")["value"] == "plain"
    assert "Triton 3.7.1 or later, which PyTorch has from 2.12.1" in choice(hybrid, "H100")["reason"]
    assert choice(model, "H100") is None
    installed(None, has_fla=False)
    assert "sapwood[fla]" in choice(hybrid, "A100")["reason"]
