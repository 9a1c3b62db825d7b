"""Ranks on several machines, each in namespaces of its own, started as docs/devices.md and examples/slurm.sh do."""

import hashlib
import sys
import time
from pathlib import Path

import faults
import hosts
import pytest
import tiny

pytestmark = pytest.mark.slow
PORT = 29500
PATIENCE = 180


@pytest.fixture
def job(job):
    # The planted pause shortens the timeout as it ends, so that a slow start is never taken for a hang.
    return job | {"steps": 4, "checkpoint.every": 2, "parallel.timeout": "20m"}


def torchrun(machine, first, job, environment=None, restarts=0):
    options = ["--nnodes=2", "--nproc-per-node=1", f"--max-restarts={restarts}", f"--local-addr={machine.address}"]
    options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={first.name}:{PORT}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *tiny.command("train", job)[1:]]
    return machine.start(command, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} | (environment or {}))


def srun(machines, job, environment):
    """Starts a task for each entry of `machines`, under a batch script that has exported WORLD_SIZE."""
    tasks = str(len(machines))
    exported = {"MASTER_ADDR": machines[0].name, "WORLD_SIZE": tasks, "SLURM_STEP_NUM_TASKS": tasks} | environment
    processes = []
    for rank, machine in enumerate(machines):
        numbers = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank - machines.index(machine))}
        processes.append(machine.start(tiny.command("train", job), exported | numbers))
    return processes


class Pause:
    """Holds every rank at one place of the run, while the test breaks something."""

    def __init__(self, folder, at, **details):
        self._gate = folder / "gate"
        self._gate.mkdir()
        self.environment = faults.environment("pause", at=at, gate=str(self._gate), **details)

    def wait_for(self, processes, machines):
        wait_until(lambda: len(list(self._gate.iterdir())) == len(processes), processes, machines)

    def end(self):
        (self._gate / "open").touch()


def said(machines):
    return "".join(machine.log.read_text() for machine in machines)


def wait_until(condition, processes, machines):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes), said(machines)
        time.sleep(0.05)


def statuses(processes, machines):
    wait_until(lambda: all(process.poll() is not None for process in processes), [], machines)
    return [process.returncode for process in processes]


def reports(job):
    return [file.read_text() for file in Path(job["output"]).glob("failures/*/report.txt")]


def weights(run):
    return hashlib.sha256(Path(run, "model/model.safetensors").read_bytes()).hexdigest()


def test_two_machines_lose_one_restart_and_end_on_the_undisturbed_weights(job, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    calm = tiny.run("train", job | {"parallel.devices": 2, "output": str(tmp_path / "calm")})
    assert calm.returncode == 0, calm.stderr
    pause = Pause(tmp_path, "step", step=4)
    with hosts.network(tmp_path) as network:
        first, second = machines = network.machines
        agents = [torchrun(machine, first, job, pause.environment, restarts=1) for machine in machines]
        pause.wait_for(agents, machines)
        wait_until(Path(job["output"], "checkpoints/step-2").exists, agents, machines)
        second.kill()
        pause.end()
        wait_until(lambda: any(reports(job)), agents[:1], machines)
        agents[1] = torchrun(second, first, job, restarts=1)
        assert statuses(agents, machines) == [0, 0], said(machines)
    (report,) = reports(job)
    assert report.startswith("Rank 1 (on second) failed first") and "step-2" in report
    assert "Resuming from" in said([first])
    assert weights(job["output"]) == weights(tmp_path / "calm")


def test_a_link_that_is_cut_in_a_step_ends_in_one_report_that_names_it(job, tmp_path):
    """The machines have only IPv6, and both still reach the run's folder."""
    pause = Pause(tmp_path, "step", step=2, timeout=2)
    with hosts.network(tmp_path, ipv6=True) as network:
        machines = network.machines
        agents = []
        for number, machine in enumerate(machines):
            options = ["--nnodes=2", f"--node-rank={number}", "--master-addr=first", f"--master-port={PORT}"]
            command = [sys.executable, "-m", "torch.distributed.run", *options, *tiny.command("train", job)[1:]]
            agents.append(machine.start(command, pause.environment))
        pause.wait_for(agents, machines)
        network.unplug(machines[1])
        pause.end()
        assert statuses(agents, machines) == [1, 1]
    (report,) = reports(job)
    ends = report.splitlines()[0].removesuffix(".").split(" can't reach ")
    assert sorted(ends) == ["first (2001:db8::1, rank 0)", "second (2001:db8::2, rank 1)"]
    assert "the link between them is cut" in report
    assert report in said(machines) and said(machines).count("can't reach") == 1


def test_a_machine_that_loses_the_link_and_the_folder_in_a_save_ends_too(job, tmp_path):
    if not Path("/dev/fuse").exists():
        pytest.skip("a folder that blocks is made with /dev/fuse")
    pause = Pause(tmp_path, "save", timeout=2)
    with hosts.network(tmp_path) as network:
        first, second = machines = network.machines
        tasks = srun([first, second, second], job | {"steps": 1}, pause.environment)
        pause.wait_for(tasks, machines)
        second.lose_folder(job["output"])
        network.unplug(second)
        pause.end()
        assert statuses(tasks, machines) == [1, 1, 1]
    (report,) = reports(job)
    assert report.startswith("first (192.0.2.1, rank 0) can't reach second (192.0.2.2, ranks 1-2).\n")
    assert "a machine is down" in report and said([first]).endswith(report)
    assert said([second]) == "Stopping here: second (192.0.2.2, ranks 1-2) can't reach first (192.0.2.1, rank 0).\n"


def test_the_first_rank_reports_a_cut_between_two_others_during_start_up(job, tmp_path):
    pause = Pause(tmp_path, "start", timeout=2)
    with hosts.network(tmp_path, count=3) as network:
        first, *others = machines = network.machines
        tasks = srun(machines, job, pause.environment)
        pause.wait_for(tasks, machines)
        network.separate(*others)
        pause.end()
        assert statuses(tasks, machines) == [1, 1, 1]
    cause, advice = said([first]).splitlines()[-2:]
    ends = cause.removesuffix(".").split(" can't reach ")
    assert sorted(ends) == ["second (192.0.2.2, rank 1)", "third (192.0.2.3, rank 2)"], said(machines)
    assert "same command" in advice and said(others) == ""


def test_machines_that_never_meet_say_where_they_tried(job, tmp_path):
    with hosts.network(tmp_path) as network:
        machines = network.machines
        network.unplug(machines[1])
        tasks = srun(machines, job | {"parallel.timeout": "1s"}, faults.environment("meet_in_haste"))
        assert statuses(tasks, machines) == [2, 2], said(machines)
    for rank, machine in enumerate(machines):
        expected = f"Rank {rank} on {machine.name} has waited 1 s for all 2 ranks to meet at first, port {PORT}."
        assert expected in said([machine]) and "Traceback" not in said([machine])


@pytest.mark.parametrize(
    ("interface", "words"),
    [("lo", "GLOO_SOCKET_IFNAME is lo, but first has no such"), ("docker0", "can't reach second (198.51.100.1")],
)
def test_the_users_interface_is_kept_and_named_if_it_leads_nowhere(job, tmp_path, interface, words):
    with hosts.network(tmp_path) as network:
        machines = network.machines
        tasks = srun(machines, job, {"GLOO_SOCKET_IFNAME": interface})
        assert 0 not in statuses(tasks, machines)
    assert words in said(machines[:1]) and "Traceback" not in said(machines), said(machines)
