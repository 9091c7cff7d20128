"""Compares the values in a model with those in the file that it was to take them from."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile

import torch

from trainwreck.recorder.loading.origins import origin_of, origins
from trainwreck.recorder.loop.trained_model import is_sharded, plain_name
from trainwreck.recorder.tensors.corners import Corners, Index, corners_of
from trainwreck.run.measurements.weights import Load, LoadedValues

Wanted = Callable[[str, torch.Tensor], bool]  # whether the file should fill this parameter
_BLOCK_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")


def saved_name(name: str, adapters: Iterable[str] = ("default",)) -> str:
    """peft leaves an adapter's own name out of its file."""
    for adapter in adapters:
        name = re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", "", name)
    return plain_name(name)


def compare_values(
    load: Load, model: torch.nn.Module, file: Mapping[str, Corners], wanted: Wanted, adapter: str = "default"
) -> Load:
    """The load with its `values`. A name in `file` that follows a colon is matched by its values alone."""
    parameters = dict(model.named_parameters())
    held = {
        name: corners
        for name, tensor in (*parameters.items(), *model.named_buffers())
        if not is_sharded(tensor) and (corners := corners_of(tensor))
    }
    in_model, in_file = Index(held.values()), Index(file.values())
    namesakes = _namesakes(model, held, file, adapter)
    equal = {name for name, keys in namesakes.items() if any(held[name].equals(file[key]) for key in keys)}
    different = [
        name
        for name, (key, *_) in namesakes.items()
        # A conversion may give one tensor's name to another.
        if name not in equal and in_model.sharing(file[key].first) <= {held[name]}
    ]
    sought = [
        name for name, one in parameters.items() if wanted(name, one) and (one.numel() or is_sharded(one))
    ]
    unfound = in_file.lacks({name: held[name] for name in sought if name in held and name not in namesakes})
    named = {key for keys in namesakes.values() for key in keys}
    unused = in_model.lacks({key: corners for key, corners in file.items() if key not in named})
    unfilled, left_over = _sizes_by_block(unfound, held), _sizes_by_block(unused, file)
    renamed = [name for name in unfound if unfilled[_block(name)] == left_over[_block(name)]]
    values = LoadedValues(
        compared=len({*sought, *namesakes} & held.keys()),
        unseen=sum(name not in held for name in sought),
        different=len(different),
        renamed=len(renamed),
        absent=len(unfound) - len(renamed),
        unused=len(unused),
        like_a_new_head=_is_like_a_new_head(model, renamed),
    )
    if different or renamed:
        origin_of(model).unfilled = {name: held[name] for name in (*different, *renamed)}
    if (lost := next(iter(different or renamed or unfound), None)) and not load.misnamed:
        in_its_place = namesakes[lost][0] if different else _counterpart(lost, held[lost], unused, file)
        load = replace(load, in_model=lost, in_file=in_its_place)
    return replace(load, values=values)


def _namesakes(
    model: torch.nn.Module, held: Mapping[str, Corners], file: Mapping[str, Corners], adapter: str
) -> dict[str, list[str]]:
    """For each parameter, the file's tensors of its shape that have one of its names. A tied one has several."""
    first_names: dict[int, str] = {}
    found = defaultdict(list)
    for alias, parameter in model.named_parameters(remove_duplicate=False):
        name, key = first_names.setdefault(id(parameter), alias), saved_name(alias, [adapter])
        if name in held and key in file and file[key].shape == held[name].shape:
            found[name].append(key)
    return dict(found)


def _block(name: str) -> str:
    number = _BLOCK_NUMBER.search(name)
    return number[1] if number else ""


def _sizes_by_block(names: Iterable[str], tensors: Mapping[str, Corners]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for name in names:
        sizes[_block(name)] += tensors[name].size
    return sizes


def _counterpart(name: str, lost: Corners, unused: list[str], file: Mapping[str, Corners]) -> str | None:
    def unlikeness(key: str) -> tuple[bool, bool]:
        return _block(key) != _block(name), file[key].size != lost.size

    return min(unused, key=unlikeness).rpartition(":")[2] if unused else None


def _is_like_a_new_head(model: torch.nn.Module, names: list[str]) -> bool:
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    path = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
    if not path or _block(f"{path}."):
        return False
    module = model.get_submodule(path)
    is_whole = len(names) == len(list(module.parameters()))
    is_small = 2 * size_of(module.parameters()) < size_of(model.parameters())
    was_pretrained = model in origins and origins[model].vocabulary and not origins[model].fresh & set(names)
    # Another model's vocabulary would have another size.
    predicts_tokens = hasattr(model, "get_output_embeddings") and module is model.get_output_embeddings()
    return is_whole and is_small and not was_pretrained and not predicts_tokens


def size_of(parameters: Iterable[torch.Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
