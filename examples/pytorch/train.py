"""Data-parallel training of a digit classifier: with PyTorch/XLA on TPUs, and else with Gloo.

It saves into TPUFLOW_OUTPUT, and goes on from there when tpuflow restarts it.
"""

import argparse
import os

import fsspec
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits

ON_TPU = os.environ.get("PJRT_DEVICE") == "TPU"
BATCH, SAVE_EVERY, TRAIN_ROWS = 128, 50, 1500

if ON_TPU:
    import torch_xla
    import torch_xla.distributed.xla_backend


def train(_process: int, steps: int) -> None:
    dist.init_process_group(*(("xla", "xla://") if ON_TPU else ("gloo",)))
    device = torch_xla.device() if ON_TPU else torch.device("cpu")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pixels, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    pixels = pixels.float() / 16

    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer, done = torch.optim.Adam(model.parameters(), 1e-2), 0
    files, path = fsspec.url_to_fs(f"{os.environ['TPUFLOW_OUTPUT']}/checkpoint.pt")
    if files.exists(path):
        with files.open(path) as file:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        print(f"Going on from step {(done := saved['step'])}")

    parallel = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step in range(done + 1, steps + 1):
        batch = torch.randint(TRAIN_ROWS, (BATCH,), generator=torch.Generator().manual_seed(step))
        own = batch[rank::ranks]
        optimizer.zero_grad()
        logits = parallel(pixels[own].to(device))
        torch.nn.functional.cross_entropy(logits, labels[own].to(device)).backward()
        optimizer.step()
        if ON_TPU:
            torch_xla.sync()
        if rank == 0 and (step % SAVE_EVERY == 0 or step == steps):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            with files.open(f"{path}.part", "wb") as file:
                torch.save(
                    torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, state), file
                )
            files.mv(f"{path}.part", path)

    guesses = model(pixels[TRAIN_ROWS:].to(device)).argmax(1).cpu()
    print(f"Rank {rank} of {ranks}: accuracy {(guesses == labels[TRAIN_ROWS:]).float().mean():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    if ON_TPU:
        torch_xla.launch(train, args=(steps,))  # a process for each of this host's chips
    else:
        train(0, steps)
