"""One module or package for each library, and the only place that names it."""
