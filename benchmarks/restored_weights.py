"""How well `weights-not-loaded` tells a restored model from one that is not, on every architecture with one head.

Each is built tiny, changed as training would, and saved. `from_pretrained` then restores one copy, and Trainer's
`load_state_dict(strict=False)` another. The truth is a comparison of every value.

    python benchmarks/restored_weights.py [HEAD]
"""

import copy
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from trainwreck.bench.pairs.architectures.catalogue import CAUSAL
from trainwreck.bench.pairs.architectures.targets import all_targets
from trainwreck.bench.pairs.architectures.tiny.building import build, default_config
from trainwreck.recorder.integrations.transformers.loading import compared_with


def outcomes(model_type: str, head: str, folder: Path) -> list[str]:
    try:
        base = build(default_config(model_type), head, is_default=True).model
        trained = copy.deepcopy(base)
        for weight in trained.parameters():
            if weight.requires_grad:
                weight.data.add_(1e-3 * torch.randn_like(weight))
        trained.save_pretrained(folder)
        base.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
        loads = {"from_pretrained": type(base).from_pretrained(folder), "load_state_dict": base}
    except Exception:
        return ["not built, saved or loaded"]
    return [f"{how}: {judged(model, trained, folder)}" for how, model in loads.items()]


def judged(model: torch.nn.Module, trained: torch.nn.Module, folder: Path) -> str:
    truth = dict(trained.named_parameters(remove_duplicate=False))
    lost = any(
        name not in truth or not torch.equal(one, truth[name]) for name, one in model.named_parameters()
    )
    values = compared_with(folder, model, "resume").values
    alarm = values is not None and values.different + values.renamed + values.absent > 0
    if lost:
        return "weights lost, and found" if alarm else "weights lost, and MISSED"
    return "restored, and a FALSE ALARM" if alarm else "restored, and passed"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    head, types = sys.argv[1] if len(sys.argv) > 1 else CAUSAL, defaultdict(list)
    for target in (target for target in all_targets() if head in target.heads):
        with tempfile.TemporaryDirectory() as folder:
            for outcome in outcomes(target.model_type, head, Path(folder)):
                types[outcome].append(target.model_type)
    for outcome, names in sorted(types.items()):
        print(f"{outcome}: {len(names)}", *(() if len(names) > 20 else names))


if __name__ == "__main__":
    main()
