"""Starting ranks."""

import os
import subprocess
import sys
from unittest import mock

import faults
import pytest
import tiny

import sapwood
from sapwood._runtime.environment import size_from_environment


def losses(run):
    return [entry["loss"] for entry in tiny.metrics(run)]


def two_tasks(port):
    return {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def together(*commands):
    processes = [
        subprocess.Popen(command, env=os.environ | env, stderr=subprocess.PIPE, text=True) for command, env in commands
    ]
    said = [process.communicate(timeout=500)[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), said
    return said


@pytest.mark.slow
@pytest.mark.wide
def test_smollm_on_two_torchrun_nodes_logs_one_processs_losses(job, smollm, port, tmp_path):
    job |= {"model": smollm, "lora.rank": 4, "optimizer.lr": 1e-3, "export.merge": False}
    sapwood.train(job, output=tmp_path / "alone")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    said = together(
        *[([*torchrun, f"--node-rank={n}", *tiny.command("train", job)[1:]], {"OMP_NUM_THREADS": "1"}) for n in (0, 1)]
    )
    assert losses(job["output"]) == pytest.approx(losses(tmp_path / "alone"), rel=1e-5)
    assert ["step 3/3" in text for text in said] == [True, False]


@pytest.mark.slow
def test_ranks_that_srun_starts_name_a_straggler_and_warn_of_idling(job, port):
    slurm = two_tasks(port) | faults.environment("slow_blocks", rank=1)
    command = tiny.command("train", job | {"batch.examples": 7, "steps": None, "epochs": 2, "batch.micro_tokens": 4096})
    said = together(*[(command, slurm | {"SLURM_PROCID": str(n), "SLURM_LOCALID": str(n)}) for n in (0, 1)])
    assert "rank 1 is a straggler" in said[0]
    assert said[1] == ""
    assert len(tiny.metrics(job["output"])[0]["rank_tokens_per_second"]) == 2
    done = tiny.run("train", job | {"batch.examples": 1, "parallel.devices": 2, "output": job["output"] + "2"})
    assert "leaves 1 of 2 ranks idle" in done.stderr


def under_srun(job, port, folders, **environment):
    """One rank in each folder. Their exit statuses, and all that they said."""
    environment |= two_tasks(port)
    ranks = [
        subprocess.Popen(
            tiny.command("train", job),
            env=os.environ | environment | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": "0"},
            cwd=folder,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, folder in enumerate(folders)
    ]
    said = "".join(rank.communicate(timeout=300)[1] for rank in ranks)
    return [rank.returncode for rank in ranks], said


@pytest.mark.slow
def test_machines_that_see_different_folders_are_refused_before_the_first_step(job, port, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    statuses, said = under_srun(job | {"output": "run"}, port, [tmp_path, elsewhere])
    assert (statuses, said.count("\n")) == ([2, 2], 1), said
    assert "isn't the same folder on every machine" in said


@pytest.mark.slow
def test_without_our_launcher_a_failure_is_still_reported_once(job, port, tmp_path):
    statuses, said = under_srun(job, port, [tmp_path] * 2, **faults.environment("crash", rank=1, step=2))
    assert (statuses, said.count("Rank 1 failed first"), said.count("Traceback")) == ([1, 1], 1, 0), said


def test_a_layout_that_doesnt_divide_the_devices_is_refused(job):
    with pytest.raises(sapwood.Refused, match="multiple of 2"):
        sapwood.train(job, parallel={"devices": 3, "tensor": 2})


@pytest.mark.slow
def test_a_rank_killed_under_torchrun_ends_with_the_undisturbed_weights(job, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    for output, fault in ("calm", {}), ("killed", faults.environment("send", signal="SIGKILL", rank=1, step=3)):
        command = tiny.command("train", job | {"steps": 4, "checkpoint.every": 1, "output": str(tmp_path / output)})
        (said,) = together(([*torchrun, *command[1:]], fault))
    assert "Restart 1" in said
    assert len({(tmp_path / run / "model/model.safetensors").read_bytes() for run in ("calm", "killed")}) == 1


@pytest.mark.slow
def test_two_machines_restart_together_though_only_one_counts_a_restart(job, port):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--max-restarts=2",
        "--local-addr=127.0.0.1",
    ]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    command = [*torchrun, *tiny.command("train", job | {"steps": 4, "checkpoint.every": 1})[1:]]
    fault = faults.environment("die_while_the_other_waits", step=3, mark=job["output"] + ".died")
    together(*[(command, fault | {"OMP_NUM_THREADS": "1"})] * 2)
    assert [entry["step"] for entry in tiny.metrics(job["output"])] == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_pod_that_is_a_world_of_one_starts_its_own_ranks(job, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setenv("RANK", "0")
    assert len(sapwood.train(job, "parallel.devices=2")["rank_tokens_per_second"]) == 2


SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "MASTER_ADDR": "first"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, (4, "3", "1")),
        (SRUN | {"WORLD_SIZE": "4"}, (4, "3", "1")),
        (SRUN | {"WORLD_SIZE": ""}, (4, "3", "1")),
        (SRUN | {"WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0"}, (4, "3", "1")),
        (SRUN | {"WORLD_SIZE": "32", "RANK": "25", "LOCAL_RANK": "5"}, (32, "25", "5")),
        (SRUN | {"WORLD_SIZE": "4", "RANK": "2", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "a"}, (4, "2", "0")),
        (SRUN | {"WORLD_SIZE": "32"}, "WORLD_SIZE is 32, but srun started 4 tasks"),
        (SRUN | {"WORLD_SIZE": "1"}, "WORLD_SIZE is 1, but srun started 4 tasks"),
        (SRUN | {"MASTER_ADDR": ""}, "export MASTER_ADDR"),
        ({"WORLD_SIZE": "4"}, "RANK isn't set"),
        ({"RANK": "1", "MASTER_ADDR": "first"}, "WORLD_SIZE isn't"),
        ({"WORLD_SIZE": "4", "RANK": "4"}, "count from 0"),
        ({"WORLD_SIZE": "2*8", "RANK": "0"}, "WORLD_SIZE must be a whole number"),
    ],
)
def test_a_launchers_variables_make_a_rank_or_are_refused_and_never_a_lone_process(variables, expected):
    with mock.patch.dict(os.environ, variables):
        if isinstance(expected, str):
            with pytest.raises(sapwood.Refused, match=expected):
                size_from_environment()
        else:
            assert (size_from_environment(), os.environ["RANK"], os.environ["LOCAL_RANK"]) == expected


@pytest.mark.slow
def test_two_processes_that_claim_one_rank_are_refused(job, port):
    shared = os.environ | {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = tiny.command("train", job)
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": rank}, stderr=subprocess.PIPE, text=True) for rank in "011"
    ]
    said = [rank.communicate(timeout=300)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [2, 2, 2] and "both have RANK=1" in said[0], said


def test_rank_alone_means_nothing_and_a_world_needs_an_address(job, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    assert sapwood.train(job)["step"] == 3 and "step 3/3" in capsys.readouterr().err
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sapwood.Refused, match="MASTER_ADDR"):
        sapwood.train(job)
