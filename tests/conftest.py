import gc
import os
import shutil
from unittest import mock

import pytest

from trainwreck.bench.machine import gpus

# Tests run side by side, a core each, and send nothing.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# A fault in a detector or in the recorder is raised, and not only reported.
os.environ.setdefault("TRAINWRECK_STRICT", "1")


QUICK = """
    logs/* symptoms/* saved/* report/test_show.py formats/test_formats.py recorder/test_secrets.py test_import_cycles.py
    bench/test_comparing.py bench/test_gates.py bench/test_reports.py bench/test_revisions.py bench/test_scoring.py
    causes/test_dataset.py causes/test_feed.py causes/test_update_weights.py compare/test_outcome.py
    integrations/test_inventory.py batches/test_rows.py probes/test_stock_only.py recorder/test_unchanged.py
    report/test_coverage.py analysis/test_diagnosis.py analysis/test_inspection.py report/test_no_text.py
""".split()  # noqa: SIM905
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    lacking = pytest.fail if os.environ.get("CI") else pytest.skip
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        lacking("there is no Chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        lacking("playwright is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail in place of a skip, unless a second GPU is what lacks",
    )
    parser.addoption("--quick", action="store_true", help="only the tests that start few processes")
    parser.addoption("--cases-out", default="out", help="the cases' results go to its folder cpu/ or cuda/")
    parser.addoption("--cases-jobs", help="processes at a time for the cases")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.name.startswith("test_") and collection_path.is_file():
        return not any(map(collection_path.match, QUICK)) or None
    return None


def pytest_sessionstart(session):
    if session.config.getoption("require_gpu") and not gpus():
        pytest.exit("torch finds no GPU", returncode=pytest.ExitCode.TESTS_FAILED)


def pytest_collection_finish():
    # Every later collection, and each search for a live tokenizer, would go through the libraries' objects.
    gc.freeze()


def lacking_hardware(item):
    needed = 2 if item.get_closest_marker("multi_gpu") else 1 if item.get_closest_marker("gpu") else 0
    if needed and len(gpus()) < needed:
        return f"needs {'two GPUs' if needed == 2 else 'a GPU'}, and torch finds {len(gpus())}"
    return None


def pytest_runtest_setup(item):
    if reason := lacking_hardware(item):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and item.config.getoption("require_gpu") and not lacking_hardware(item):
        report.outcome, report.longrepr = "failed", f"With --require-gpu, a skip fails. {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def one_gpu_for_trainer(request):
    """With more in sight, Trainer would take DataParallel, and SFTTrainer would refuse to start."""
    if not request.node.get_closest_marker("gpu") or request.node.get_closest_marker("multi_gpu"):
        yield
        return
    from transformers import TrainingArguments

    real = TrainingArguments.n_gpu.fget
    with mock.patch.object(TrainingArguments, "n_gpu", property(lambda self: min(real(self), 1))):
        yield
