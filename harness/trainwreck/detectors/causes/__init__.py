"""Detectors that name a cause, in a folder for each family. They need a recording."""

import pkgutil
from typing import get_args

from trainwreck.detectors.base import Family, detectors_in

_FILES = [
    f"{family}.{file.name}"
    for family in get_args(Family)
    for file in pkgutil.iter_modules([f"{__path__[0]}/{family}"])
]
CAUSES = detectors_in(__name__, *_FILES)
