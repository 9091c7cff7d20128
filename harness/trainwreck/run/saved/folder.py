"""Finds the saved models in a folder, and reads each into a Run."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainwreck.errors import InputError
from trainwreck.run.model import LabelledRun, Run
from trainwreck.run.saved.facts import SAFETENSORS, WEIGHT_SUFFIXES, BrokenFile, SavedModel, SavedTensor
from trainwreck.run.saved.settings import AdapterConfig, Config, GenerationConfig, Index, Settings
from trainwreck.run.saved.tensors import Damaged, TooLarge, check_start, read_tensors, without_packed_values

_NOT_WEIGHTS = re.compile(
    r"training_args|optimizer|scheduler|rng_state|random_states|scaler|sampler|dl_state"
)
_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\..+)")
_CONFIGS = ("config.json", "adapter_config.json")
_OF_A_TRAINER = ("training_args.bin", "trainer_state.json")
_SHARDED = ("global_step*/*.pt", "pytorch_model*/*.distcp")
_USUAL_STARTS = (True, "gaussian", "eva", "lycoris")  # with these, a new adapter changes nothing
_GENERATES = re.compile(r"For(CausalLM|ConditionalGeneration)|LMHeadModel")


def _is_weights(path: Path) -> bool:
    return path.suffix in WEIGHT_SUFFIXES and not _NOT_WEIGHTS.match(path.name)


def has_a_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIGS)


def read_saved_models(path: Path) -> list[LabelledRun]:
    """The folder's own model, a pipeline's parts, and the checkpoints back to the newest whole and finite one."""
    try:
        if not path.is_dir():
            return [_labelled(path.name, _read(path.parent, [path], whole=False))]
        parts = sorted(path.glob("*/")) if (path / "model_index.json").is_file() else []
        found = [
            _labelled(folder.resolve().name, _read(folder, files))
            for folder in (path, *parts)
            if (files := _weights_in(folder)) or any(folder.glob("*.index.json"))
        ]
        checkpoints = list(_checkpoints(path))
        if not found and checkpoints and _lacks_its_weights(path):
            found = [read_without_weights(path)]
        return [*found, *checkpoints]
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from error
    except TooLarge as error:
        raise InputError(f"in {path}, {error}.") from error


def _lacks_its_weights(folder: Path) -> bool:
    """DeepSpeed and FSDP save theirs in a folder below."""
    is_sharded = any(any(folder.glob(one)) for one in _SHARDED)
    return has_a_config(folder) and not _weights_in(folder) and not is_sharded


def read_without_weights(folder: Path, may_be_logs_alone: bool = False) -> LabelledRun:
    return _labelled(folder.resolve().name, SavedModel(may_be_logs_alone=may_be_logs_alone))


def _checkpoints(folder: Path) -> Iterator[LabelledRun]:
    numbered = [one for one in folder.glob("checkpoint-*/") if re.fullmatch("checkpoint-[0-9]+", one.name)]
    for checkpoint in sorted(numbered, key=lambda one: -int(one.name.partition("-")[2])):
        # Where no checkpoint has weights, only the logs were copied.
        if _lacks_its_weights(checkpoint) and any(map(_weights_in, numbered)):
            yield read_without_weights(checkpoint)
        if files := _weights_in(checkpoint):
            model = _read(checkpoint, files)
            yield _labelled(checkpoint.name, model)
            if not model.broken and not any(tensor.nan or tensor.infinite for tensor in model.tensors):
                return


def _labelled(label: str, model: SavedModel) -> LabelledRun:
    return LabelledRun(label, Run({}, events=(model,)))


def _weights_in(folder: Path) -> list[Path]:
    """A pickle counts only beside a config, since a folder of logs may hold any other."""
    named = filter(_is_weights, folder.iterdir())
    files = sorted(one for one in named if one.is_file() or not one.exists())
    return [one for one in files if one.suffix == SAFETENSORS] or (files if has_a_config(folder) else [])


def _read(folder: Path, files: list[Path], whole: bool = True) -> SavedModel:
    settings, tensors, pickled = Settings(folder), list[SavedTensor](), []
    for path in files:
        try:
            if not path.exists() and path.is_symlink():
                raise Damaged("is a link to a file that does not exist")
            if path.suffix == SAFETENSORS:
                tensors += read_tensors(path)
            else:
                _check_the_archive(path)
                pickled.append(path.name)
        except Damaged as damage:
            settings.broken.append(BrokenFile(path.name, str(damage)))
        except TooLarge as error:
            raise TooLarge(f"{path.name} {error}") from None
    if whole:
        settings.broken += _missing(folder, settings, files, None if pickled or settings.broken else tensors)
    adapter = settings.read("adapter_config.json", AdapterConfig)
    is_alone = all(one.name.startswith("adapter_") for one in files) or not (folder / "config.json").exists()
    is_adapter = adapter is not None and is_alone
    config = settings.read("config.json", Config) or Config()
    sources = settings.read("generation_config.json", GenerationConfig), config, config.text_config
    stops = next((one.eos_token_id for one in sources if one and one.eos_token_id is not None), None)
    model = SavedModel(
        tensors=without_packed_values(tensors),
        broken=settings.broken,
        pickled=pickled,
        is_adapter=is_adapter,
        adapter_has_usual_start=adapter is None or adapter.init in _USUAL_STARTS,
        is_transformers=config.model_type is not None and not is_adapter,
        was_trained_here=any((folder / name).exists() for name in _OF_A_TRAINER),
        generates=any(map(_GENERATES.search, config.architectures or ())),
        vocab_size=config.vocab_size if isinstance(config.vocab_size, int) else None,
        ties_embeddings=config.tie_word_embeddings,
        stop_ids=[stops] if isinstance(stops, int) else stops,
    )
    try:
        return replace(model, tokenizer=settings.tokenizer())
    except TooLarge as error:
        return replace(model, unread_tokenizer=str(error))


def _check_the_archive(path: Path) -> None:
    """torch.save writes a zip archive, whose directory comes last."""
    with path.open("rb") as file:
        check_start(file)
        if file.read(2) == b"PK" and not zipfile.is_zipfile(file):
            raise Damaged("is cut off")


def _missing(
    folder: Path, settings: Settings, files: list[Path], tensors: list[SavedTensor] | None
) -> list[BrokenFile]:
    """Shards that the others' names or an index promise, and tensors that an index lists."""
    wanted, present, faults = set[str](), {one.name for one in files}, []
    for stem, _, count, suffix in (match.groups() for one in files if (match := _SHARD.fullmatch(one.name))):
        first = 0 if (folder / f"{stem}-00000-of-{count}{suffix}").exists() else 1
        wanted |= {f"{stem}-{number:05}-of-{count}{suffix}" for number in range(first, int(count) + first)}
    suffixes, held = {one.suffix for one in files}, {tensor.name for tensor in tensors or ()}
    indexes = [one.name for one in sorted(folder.glob("*.index*.json"))]
    for name in indexes:
        whole_file = folder / name.partition(".index")[0]
        if (suffixes and whole_file.suffix not in suffixes) or whole_file.exists():  # that index is not used
            continue
        listed = index.weight_map if (index := settings.read(name, Index)) else {}
        wanted |= set(listed.values())
        if tensors is not None and wanted <= present and (lost := sorted(listed.keys() - held)):
            faults.append(BrokenFile(name, f"lists {lost[0]}, which no shard holds"))
    if wanted and not indexes and (folder / "config.json").exists():
        faults.append(BrokenFile("The index of the shards", "is missing"))
    return [BrokenFile(name, "is missing") for name in sorted(wanted - present)] + faults
