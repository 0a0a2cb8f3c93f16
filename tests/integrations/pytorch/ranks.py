"""Loops on several processes. Starting those takes seconds, so one start runs all the loops."""

import logging
import math
import pickle
import subprocess
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rl_metrics_plugin import Rollback, Rule, attach, default_callbacks
from rl_metrics_plugin.integrations.pytorch import ranks

STEPS, BAD_STEP, BAD_RANK, CLIP = 6, 4, 1, 0.5


def wrapped(layout, net):
    if layout == "fsdp":
        return fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return net if layout == "by_hand" else nn.parallel.DistributedDataParallel(net)


def unsynced(layout, model, is_last):
    if layout == "fsdp":
        model.set_requires_gradient_sync(is_last)
    return model.no_sync() if layout == "ddp" and not is_last else nullcontext()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def callbacks_for(action):
    if action in (None, "rollback"):
        return [*default_callbacks(), *([Rollback()] if action else [])]
    return default_callbacks(rules=[Rule("large", lambda u: u.loss > 1000, ("warn", action))])


def train(
    folder, layout="ddp", *, bad=None, action=None, passes=1, clip=CLIP, watched="group", **options
):
    """Return what this rank has seen. `watched` may also be "each" or "first", without a group."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
    net.register_buffer("scale", torch.ones(()))
    model = wrapped(layout, net)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    torch.manual_seed(1 + rank)
    attachment = nullcontext()
    if watched != "first" or rank == 0:
        group = dist.group.WORLD if watched == "group" else None
        if options.pop("step_zero", False):
            options |= {"env": "CartPole-v1", "act": lambda obs: model(torch.tensor(obs)).argmax()}
        callbacks = callbacks_for(action)
        attachment = attach(
            model, optimizer=optimizer, logdir=folder, group=group, callbacks=callbacks, **options
        )

    seen = {"norms": [], "results": []}
    with attachment as run:
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            for number in range(passes):
                batch = {"obs": torch.randn(8, 4), "rewards": torch.randn(8) * (1 + rank)}
                if bad is not None and (step, rank, number) == (BAD_STEP, BAD_RANK, 0):
                    batch["rewards"][5] = bad
                with unsynced(layout, model, number == passes - 1):
                    loss = loss_of(net if layout == "bypassed" else model, batch)
                    if run:
                        run.observe(loss, batch)
                    loss.backward()
            if layout == "by_hand":
                for weights in net.parameters():
                    dist.all_reduce(weights.grad)
                    weights.grad /= dist.get_world_size()
            seen["norms"].append(float(whole(nn.utils.clip_grad_norm_(net.parameters(), clip))))
            optimizer.step()
            if run:
                result = run.report(
                    step * 64, returns=[100.0 * rank], value_loss=1 + rank, mine=rank
                )
                seen["results"].append(result)
                if result.get("done"):
                    break
    seen["weights"] = torch.cat([whole(p.detach()).ravel() for p in net.parameters()]).tolist()
    return seen


def loss_of(model, batch):
    return (model(batch["obs"])[:, 0] - batch["rewards"]).square().mean()


def leave_early(folder):
    """The last rank leaves its `with` block, and waits for the others in a barrier."""
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, optimizer=optimizer, logdir=folder, group=dist.group.WORLD) as run:
        steps = [1] if dist.get_rank() == dist.get_world_size() - 1 else [1, 2, 3]
        return {"steps": [run.report(step, returns=[1.0])["rl"]["step"] for step in steps]}


def take_unequal_steps(folder):
    """Each rank takes steps of its own, and then they average their weights."""
    ranks.STEP_TIMEOUT = timedelta(seconds=2)
    rank = dist.get_rank()
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"logdir": folder, "group": dist.group.WORLD, "callbacks": callbacks_for("rollback")}
    with attach(model, optimizer=optimizer, **options) as run:
        for _ in range(2 + rank):
            optimizer.zero_grad()
            model(torch.ones(1)).sum().backward()
            optimizer.step()
        dist.all_reduce(model.weight.data)
        return {"result": run.report(1, returns=[100.0] * 100 if rank == 1 else [0.0] * 900)}


HAS_FSDP = hasattr(torch.cpu.Stream, "record_event")  # Early releases shard only on a GPU.
LAYOUTS = ("ddp", "fsdp", "by_hand") if HAS_FSDP else ("ddp", "by_hand")
OTHER_LOOPS = {"left": leave_early, "unequal": take_unequal_steps}
LOOPS = {
    **{f"{each}": {"layout": each, "passes": 2, "step_zero": True} for each in LAYOUTS},
    **{f"{each} unclipped": {"layout": each, "clip": 1e9} for each in LAYOUTS},
    **{f"{each} nan": {"layout": each, "passes": 2, "bad": math.nan} for each in LAYOUTS},
    **{
        f"{layout} {action}": {"layout": layout, "bad": bad, "action": action}
        for layout in LAYOUTS
        for action, bad in (("skip", 1e3), ("stop", 1e3), ("rollback", math.nan))
    },
    "bypassed": {"layout": "bypassed"},
    "replayed": {"bad": math.nan, "loss_fn": loss_of},
    "first alone": {"bad": math.nan, "watched": "first", "step_zero": True},
    "each alone": {"watched": "each"},
    **{f"{each} refused": {"watched": "each", "action": each} for each in ("skip", "rollback")},
}
if HAS_FSDP:
    LOOPS["first alone fsdp"] = {"layout": "fsdp", "bad": math.nan, "watched": "first"}


def run_all(size, folder):
    """Return, for each loop, what each rank has seen."""
    command = [sys.executable, "-m", __name__, str(size), str(folder)]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(size)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    by_rank = [pickle.loads((folder / f"{rank}.pkl").read_bytes()) for rank in range(size)]
    return {name: [each[name] for each in by_rank] for name in by_rank[0]}


def main(size, folder, rank):
    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=60), size, rank)
    warnings = []
    handler = logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("rl_metrics_plugin").addHandler(handler)

    seen = {}
    for name in (*LOOPS, *OTHER_LOOPS):
        try:
            seen[name] = (
                train(folder / name, **LOOPS[name])
                if name in LOOPS
                else OTHER_LOOPS[name](folder / name)
            )
        except ValueError:
            seen[name] = {"error": traceback.format_exc()}
        seen[name]["warnings"] = warnings.copy()
        warnings.clear()
        dist.barrier()
    (folder / f"{rank}.pkl").write_bytes(pickle.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
