from tools.import_cycles import main


def test_lazy_and_type_checking_imports_close_a_cycle_too(tmp_path, monkeypatch, capsys):
    modules = {
        "__init__": "",
        "outside": "import knotted.a",
        "a": "import knotted.b",
        "b": "def later():\n    import knotted.c",
        "c": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import knotted.a",
    }
    (package := tmp_path / "knotted").mkdir()
    for name, source in modules.items():
        (package / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert main("knotted") == 1
    assert capsys.readouterr().out.endswith("Modules on an import cycle: 3\n")
    (package / "c.py").write_text("")
    assert main("knotted") == 0
