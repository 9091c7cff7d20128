"""Finds a sample's rows in the user's data file by their content."""
