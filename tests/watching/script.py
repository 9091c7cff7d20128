"""A stranger's plain loop, which imports torch alone. Its first argument says what goes wrong at step 6."""

import os
import signal
import sys
import time
from pathlib import Path

assert "torch" not in sys.modules
assert "numpy" not in sys.modules

import torch  # noqa: E402

trouble, steps = sys.argv[1], int(sys.argv[2])
print("arguments:", sys.argv[3:])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
sampler = None
rows = [torch.arange(row, row + 9) % 50 for row in range(steps * 4)]
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
batches = torch.utils.data.DataLoader(rows, batch_size=2 if sampler else 4, sampler=sampler)
try:
    for step, ids in enumerate(batches, 1):
        logits = model(ids[:, :-1])
        if step == 6 and trouble == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 6 and trouble == "memory":
            raise MemoryError("out of memory")
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        if step >= 6 and trouble == "nan":
            loss = (-loss).log()
            time.sleep(0.05)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
finally:
    torch.save(model.state_dict(), "model.pt")
Path("done").touch()
if sampler:
    del model, optimizer, logits, loss
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
sys.exit(7 if trouble == "status" else 0)
