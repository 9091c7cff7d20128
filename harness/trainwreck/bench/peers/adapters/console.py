"""Runs a tool's own command in this process, since its start-up would cost more than its work."""

import io
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any
from unittest import mock


def json_printed_by(main: Callable[[], object], *arguments: object) -> Any:
    argv = ["tool", *map(str, arguments)]
    with (
        mock.patch.object(sys, "argv", argv),
        redirect_stdout(io.StringIO()) as printed,
        suppress(SystemExit),
    ):
        main()
    return json.loads(printed.getvalue())
