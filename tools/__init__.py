"""The maintainers' scripts, which nox runs in the root of a checkout. They are not in the wheel."""
