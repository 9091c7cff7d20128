"""Several rows in one sequence."""
