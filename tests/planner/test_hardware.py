import pytest

import sapwood
from sapwood._planner import hardware
from sapwood._planner.hardware import GIB, described, known_gpu


@pytest.mark.parametrize(
    ("text", "count", "name"),
    [
        *[(text, 2, "T4") for text in ("2xT4", "T4 x2", "T4x2", "t4 * 2")],
        *[(text, 8, "H100") for text in ("H100:8", "8 H100", "8x NVIDIA H100 SXM 80GB")],
        ("A100-40G", 1, "A100-40GB"),
        ("4 V100-32G", 4, "V100-32GB"),
        ("A10G", 1, "A10G"),
        ("H100 NVL", 1, "H100-NVL"),
        ("RTX PRO 6000", 1, "RTX-PRO-6000"),
        ("RTX A6000", 1, "A6000"),
        ("2 x 5090", 2, "RTX-5090"),
        ("MI300X x8", 8, "MI300X"),
        *[(name, 1, name) for name in ("H800", "H20", "GH200", "GB200", "B300", "A10", "A40", "L40", "P100")],
        *[(name, 1, name) for name in ("MI325X", "MI355X")],
    ],
)
def test_gpus_as_people_write_them(text, count, name):
    assert (described(text).count, described(text).name) == (count, name)


@pytest.mark.parametrize("text", ["H100 eight", "A100-20G", "H200 NVL", "8xH100 x2", "RTX 6000 Ada"])
def test_no_word_of_a_gpus_name_is_passed_over(text):
    with pytest.raises(sapwood.Refused):
        described(text)


def test_drivers_names():
    assert known_gpu("NVIDIA RTX PRO 6000 Blackwell Server Edition").name == "RTX-PRO-6000"
    assert known_gpu("Tesla P100-PCIE-16GB").name == "P100"


def test_the_lowest_cgroup_limit_holds(tmp_path, monkeypatch):
    (tmp_path / "v2").write_text("max\n")
    (tmp_path / "v1").write_text(f"{GIB}\n")
    monkeypatch.setattr(hardware, "_CGROUP_LIMITS", [tmp_path / "v2", tmp_path / "absent", tmp_path / "v1"])
    assert hardware.host_memory() == GIB
