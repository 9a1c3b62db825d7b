"""Brings about the fault that PLANTED_FAULT describes, in the process that trains. See `faults.py`."""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

DETAILS = json.loads(os.environ.get("PLANTED_FAULT", "{}"))
RANK = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))


def before(owner, name, action):
    original = getattr(owner, name)

    def replacement(*arguments, **keywords):
        action(*arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, replacement)


def at_step(action):
    from sapwood._training.trainer import Trainer

    before(Trainer, "train_step", lambda _, batch: batch.step == DETAILS.get("step", batch.step) and action())


def slow_steps():
    at_step(lambda: time.sleep(DETAILS["seconds"]))


def slow_blocks():
    from sapwood._models.nn.mlp import MLP

    before(MLP, "forward", lambda *_: time.sleep(0.1))


def slow_save():
    from sapwood._runs import checkpointer

    before(checkpointer, "write_tensors", lambda *_: time.sleep(DETAILS["seconds"]))


def crash():
    at_step(lambda: 1 / 0)


def crash_before_training():
    from sapwood._runs.run import Run

    before(Run, "prove_saving", lambda *_: 1 / 0)


def hang():
    def stuck_reading_a_file():
        if DETAILS.get("aloud"):
            print("Hanging.", file=sys.stderr, flush=True)
        time.sleep(999)

    at_step(stuck_reading_a_file)


def send():
    at_step(lambda: os.kill(os.getpid(), getattr(signal, DETAILS["signal"])))


def die_while_the_other_waits():
    """The other rank doesn't notice, as in an NCCL collective, so its own launcher counts no failure."""
    if "RANK" in os.environ and not Path(DETAILS["mark"]).exists():
        at_step(lambda: (Path(DETAILS["mark"]).touch(), os._exit(1)) if RANK else time.sleep(999))


def pause():
    """Holds the rank until the test opens the gate. A `timeout` then replaces the run's."""
    from sapwood._runs import checkpointer
    from sapwood._runs.run import Run
    from sapwood._runtime import links
    from sapwood._runtime.world import World

    gate = Path(DETAILS["gate"])
    worlds = []

    def wait(*_):
        world = worlds[0]
        timeout = DETAILS.get("timeout", world.timeout)
        world.links.timeout = timeout  # before the cut, since a round of probes keeps the timeout that it began with
        (gate / str(RANK)).touch()
        while not (gate / "open").exists():
            time.sleep(0.05)
        world.timeout = timeout

    links._MAX_SECONDS_BETWEEN_ROUNDS = 0.2
    before(World, "adopt", lambda world, *_: worlds.append(world))
    if DETAILS["at"] == "start":
        before(Run, "prove_saving", wait)
    elif DETAILS["at"] == "save":
        before(checkpointer, "write_tensors", wait)
    else:
        at_step(wait)


def meet_in_haste():
    from sapwood._runtime import meeting

    meeting.MIN_SECONDS_TO_MEET = 0


def stuck_gpu():
    """As with NCCL, the host runs ahead and queues three more collectives, which its device never starts."""
    from sapwood import _compat

    entered = _compat.collectives_entered

    def status(group):
        counts = {"enqueued": entered(group) + 3, "started": entered(group), "completed": entered(group)}
        return {f"last_{state}_collective": str(count) for state, count in counts.items()}

    def wait_for_the_device():
        _compat.collectives_entered = lambda group: entered(group) + 3
        _compat.nccl_status = status
        time.sleep(999)

    at_step(wait_for_the_device)


def stuck_collective():
    """Both ranks enter a broadcast, and each waits for the other to send."""
    import torch

    at_step(lambda: torch.distributed.broadcast(torch.zeros(1), src=1 - RANK))


def exhaust_memory():
    import torch

    at_step(lambda: torch.empty(2**50))


def exhaust_memory_above():
    """From `step` on, memory runs out `within` a backward pass or an update while forests may have over `tokens`."""
    import torch

    from sapwood._training.optimizer import Optimizer
    from sapwood._training.trainer import Trainer

    is_too_large = []

    def note(trainer, batch):
        is_too_large[:] = [batch.step >= DETAILS["step"] and trainer.runner.packer.budget > DETAILS["tokens"]]

    before(Trainer, "train_step", note)
    owner, name = {"backward": (torch.autograd, "backward"), "update": (Optimizer, "step")}[DETAILS["within"]]
    before(owner, name, lambda *_: any(is_too_large) and torch.empty(2**50))


def abort_as_rocm_does():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    at_step(lambda: (os.write(2, b"Queue aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES\n"), os.abort()))


def refuse_large_files():
    """The system then fails a write part of the way through, as a full disk does."""

    def once_the_last_save_is_whole():
        while not Path(DETAILS["after"]).exists():
            time.sleep(0.05)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    at_step(once_the_last_save_is_whole)


def shard_frozen_weights():
    from sapwood._planner import planner

    options = planner._options  # a model that is too large to keep its frozen weights whole
    planner._options = lambda *arguments: options(*arguments)._replace(keep_gathered=(False,))


def shorten_the_grace():
    """The elastic launcher kills its ranks 30 seconds after it has passed a signal on."""
    from torch.distributed.elastic.multiprocessing.api import PContext

    close = PContext.close
    PContext.close = lambda self, death_sig=None, timeout=None: close(self, death_sig, DETAILS["grace"])


def turn_on_cuda_quirks():
    sys.path.append(str(Path(__file__).parents[1]))
    import cuda_quirks

    cuda_quirks.turn_on()


if "CUDA_QUIRKS" in os.environ and {"sapwood", "sapwood._commands.rank"} & set(sys.orig_argv):
    turn_on_cuda_quirks()
is_launcher = "RANK" not in os.environ and any("parallel.devices" in argument for argument in sys.orig_argv)
is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
if is_launcher and "grace" in DETAILS:
    shorten_the_grace()
if DETAILS and not is_launcher and is_first_attempt and DETAILS.get("rank", RANK) == RANK:
    globals()[DETAILS["fault"]]()
