"""Checks the exported tasks, and scores solvers on them."""
