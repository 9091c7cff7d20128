"""Counts the modules that lie on an import cycle, and fails unless there is none.

Imports inside a function or under TYPE_CHECKING count too.
"""

import sys

import grimp


def cycles(package: str) -> dict[str, tuple[str, ...]]:
    """For each module on a cycle, the shortest one."""
    graph = grimp.build_graph(package, cache_dir=None)
    found = {}
    for module in sorted(graph.modules):
        imported = sorted(graph.find_modules_directly_imported_by(module) - {module})
        if ways_back := [chain for other in imported if (chain := graph.find_shortest_chain(other, module))]:
            found[module] = (module, *min(ways_back, key=len))
    return found


def main(package: str = "trainwreck") -> int:
    found = cycles(package)
    for cycle in {frozenset(cycle): cycle for cycle in found.values()}.values():
        print(" -> ".join(cycle))
    print(f"Modules on an import cycle: {len(found)}")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
