import math
import shutil

import pytest

from tools.unlearned import FAILS, MEETS, without_learning
from trainwreck.bench.case import case_folders, load_cases
from trainwreck.bench.plan import Request
from trainwreck.kit.learning import if_it_learned, share_removed


def test_a_bound_that_needs_no_learning_is_found(tmp_path):
    for name in ("sound", "weak"):
        shutil.copytree(case_folders()["eval-in-train-mode"], tmp_path / "cases" / name)
    script = tmp_path / "cases" / "weak" / "train.py"
    script.write_text(script.read_text().replace("args.out, distance,", "args.out, abs(true - logged),"))
    request = Request("test", tmp_path / "out", jobs=1, time_limit=300)
    found = without_learning(load_cases(root=tmp_path / "cases"), request)
    assert found == {"sound": (None, FAILS), "weak": (0, MEETS)}


@pytest.mark.parametrize("after", [2.0, 1.99, 3.0, math.nan, math.inf])
def test_an_outcome_counts_only_if_the_loss_fell(after):
    assert if_it_learned(7.0, 2.0, 1.0) == 7.0
    assert math.isnan(if_it_learned(7.0, 2.0, after))
    assert share_removed(2.0, after) < 0.01
