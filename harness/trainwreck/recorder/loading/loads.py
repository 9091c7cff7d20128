"""Measures how well the names in a file of weights matched the model's, and what was filled in later."""

from collections.abc import Collection, Iterator
from typing import Any

from trainwreck.recorder.loading.origins import origins
from trainwreck.recorder.tensors.corners import corners_of
from trainwreck.run.measurements.weights import Load, LoadedBy

_WRAPPING = {
    "module",
    "_orig_mod",
    "base_model",
    "model",
    "base_layer",
    "default",
    "_checkpoint_wrapped_module",
}


def compare_names(
    loader: LoadedBy, missing: Collection[str] = (), unexpected: Collection[str] = (), **fields: Any
) -> Load:
    twins = _twins(missing, unexpected)
    in_model, in_file = twins[0] if twins else (min(missing, default=None), min(unexpected, default=None))
    fields |= {"missing": len(missing), "unexpected": len(unexpected), "misnamed": len(twins)}
    return Load(loader=loader, in_model=in_model, in_file=in_file, **fields)


def filled_since() -> Iterator[Load]:
    """A load for each model whose unfilled parameters the script has since filled in some way of its own."""
    for model, origin in list(origins.items()):
        if origin.unfilled and origin.load_number and not origin.trained:
            now = dict(model.named_parameters())
            pairs = ((corners_of(now.get(name)), then) for name, then in origin.unfilled.items())
            if all(new and not new.equals(old) for new, old in pairs):
                yield compare_names("state_dict", model=origin.load_number)
                origin.unfilled, origin.load_number = {}, None


def _twins(missing: Collection[str], unexpected: Collection[str]) -> list[tuple[str, str]]:
    """Names in the model and in the file that differ only by a wrapper or a prefix."""
    if not missing or not unexpected:
        return []
    wanted = {_bare(name): name for name in missing}
    endings = {ending: name for bare, name in wanted.items() for ending in _endings(bare)}
    twins = []
    for key in sorted(unexpected):
        bare = _bare(key)
        shorter = next((wanted[ending] for ending in [bare, *_endings(bare)] if ending in wanted), None)
        if name := shorter or endings.get(bare):
            twins.append((name, key))
    return twins


def _bare(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPING)


def _endings(parts: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Those that still name a module: every layer has a `weight`."""
    return [parts[start:] for start in range(1, len(parts) - 1)]
