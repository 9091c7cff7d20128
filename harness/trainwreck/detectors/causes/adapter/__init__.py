"""Adapters that do not train, load, merge or save as they should."""
