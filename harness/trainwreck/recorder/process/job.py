"""Tells the ranks of this job from those of any other that records into the same folder."""

import hashlib
import os
import secrets
import weakref

import torch

_STORE_KEY = "trainwreck/job"
_SHARED_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID")
_names = weakref.WeakKeyDictionary["torch.distributed.ProcessGroup", str]()


def job_name(world_size: int) -> str:
    """The same on every rank, on whichever node it is."""
    if world_size == 1:
        return secrets.token_hex(8)
    try:
        group = torch.distributed.group.WORLD
        if group not in _names:
            # The first rank to come names the job, in the store where the ranks met. None waits for another.
            store = torch.distributed.distributed_c10d._get_default_store()
            _names[group] = store.compare_set(_STORE_KEY, "", secrets.token_hex(8)).decode()
        return _names[group]
    except Exception:  # a backend with no store, such as MPI
        shared = "\n".join(os.environ.get(name, "") for name in _SHARED_VARIABLES)
        return hashlib.sha256(shared.encode()).hexdigest()[:16]
