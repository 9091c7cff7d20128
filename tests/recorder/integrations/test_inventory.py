"""The list of what the recorder patches and reads, against the installed libraries and against our own source."""

import ast
import dataclasses
import functools
import inspect
import pkgutil
import re
from importlib import import_module
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest

import trainwreck.recorder
from recorder import tiny
from trainwreck.detectors.judge import STRICT, judge
from trainwreck.recorder.integrations import inventory
from trainwreck.recorder.integrations.pytorch import steps
from trainwreck.recorder.process import active, attach, patching
from trainwreck.run.recording import read_recording
from watching import watching

PATCHES = [
    *inventory.PATCHES,
    inventory.PREPARATION,
    inventory.SCORING,
    inventory.SLOW_ROW,
    inventory.NORMS,
    *inventory.ADDITIONS,
    *inventory.MEASURING,
    *chain(*inventory.CHANGES.values()),
]
# Of Python itself, and marks that we set.
NOT_A_LIBRARYS = {
    *(
        "_current_frames",
        "_exit",
        "_getframe",
        "exec_module",
        "exit",
        "find_spec",
        "func",
        "last_value",
        "ps1",
        "strerror",
    ),
    *("_array", "_events", "_tensor", "draw", "is_a_probe", "trainwreck_follows"),
}


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: f"{patch.module}:{patch.target}")
def test_each_patch_finds_its_function_and_its_arguments(patch):
    owner, name = patching.find(import_module(patch.module), patch)
    assert callable(inventory.resolve(patch.listener))
    assert len(patching.parameters_of(getattr(owner, name), patch).read) == len(patch.arguments)


def has(owner, name):
    """An attribute that is set on instances is known only by the source."""
    if hasattr(owner, name):
        return True
    homes = {inspect.getmodule(part) for part in getattr(owner, "__mro__", [owner])}
    sources = [inspect.getsource(home) for home in homes if getattr(home, "__file__", "").endswith(".py")]
    return any(re.search(rf"\b{name}\b", source) for source in sources)


@pytest.mark.parametrize("owner", inventory.ATTRIBUTES)
def test_each_attribute_is_still_in_its_library(owner):
    import_module(owner.partition(".")[0].partition(":")[0])
    found = pkgutil.resolve_name(owner)
    assert [name for name in inventory.ATTRIBUTES[owner].split() if not has(found, name)] == []
    assert not has(found, "renamed_upstream")


def names_that_could_vanish_unnoticed(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name) if name.startswith("_"):
                yield name
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]):
                yield name


def test_every_private_or_optional_attribute_that_we_read_is_listed():
    package = Path(trainwreck.__file__).parent
    files = [*package.glob("recorder/**/*.py"), *package.glob("why/patches/*.py")]
    read = {
        name for path in files for name in names_that_could_vanish_unnoticed(ast.parse(path.read_bytes()))
    }
    listed = {*" ".join(inventory.ATTRIBUTES.values()).split(), *inventory.UNTESTED_ATTRIBUTES}
    assert {name for name in read - listed - NOT_A_LIBRARYS if not name.endswith("__")} == set()


@pytest.mark.parametrize("change", ["function", "argument"])
def test_a_rename_upstream_costs_a_warning_and_is_never_clean(change, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(active, "unhooked", {})
    monkeypatch.delenv(STRICT)
    library = SimpleNamespace(__name__="library", save=lambda folder: f"saved to {folder}")
    patch = inventory.Patch("library", "save", "transformers.saves:saved", "saves", ("save_directory",))
    attach._apply(dataclasses.replace(patch, target="store") if change == "function" else patch, library)
    with watching(tmp_path):
        tiny.loop()
        assert library.save("out") == "saved to out"
    assert "this version of library is not understood" in capsys.readouterr().err
    judgement = judge(*read_recording(tmp_path))
    assert judgement.verdict == "undecided"
    assert "save-mismatch" in judgement.not_checked.keys() - judgement.not_applicable


@pytest.mark.parametrize("home", ["torch.nn.utils.clip_grad", "torch.nn.utils"])
def test_a_function_is_shared_wherever_it_says_that_it_lives_and_a_scripts_own_stays(home):
    def original(): ...

    original.__module__ = home
    changed_by_why = functools.wraps(original)(lambda: None)
    patched = functools.wraps(changed_by_why)(lambda: None)
    own = functools.wraps(original)(lambda: None)
    for present, expected in ((original, patched), (own, own)):
        package = SimpleNamespace(clip_grad=SimpleNamespace(clip_grad_norm_=patched), clip_grad_norm_=present)
        steps.share_clip(package, "clip_grad_norm_")
        assert package.clip_grad_norm_ is expected


def test_a_listener_that_cannot_be_loaded_fails_no_class_statement():
    class Base: ...

    with pytest.raises(ImportError):
        patching.wrap_in_every_subclass(Base, inventory.Patch("library", "Base.save", "gone:saved", "saves"))

    class Own(Base):
        def save(self): ...
