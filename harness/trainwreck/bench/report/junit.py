"""The results as JUnit XML: a test for each case and control. A detector's miss is a result, and fails no test."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from trainwreck.bench.results import GENERATOR, CaseResult, Results
from trainwreck.report.text import plain

_TAGS = {"not-reproduced": "failure", "error": "error", "skipped": "skipped"}


def junit_xml(results: Results) -> str:
    statuses = Counter(case.status for case in results.everything)
    counts = {
        "name": GENERATOR,
        "tests": str(len(results.everything)),
        "failures": str(statuses["not-reproduced"]),
        "errors": str(statuses["error"]),
        "skipped": str(statuses["skipped"]),
        "time": str(results.environment.seconds),
    }
    root = Element("testsuites", counts)
    SubElement(root, "testsuite", counts).extend(map(_test, results.everything))
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"


def _test(case: CaseResult) -> Element:
    seconds = sum(run.seconds for run in case.runs)
    shelf = "controls" if case.is_control else "cases"
    test = Element("testcase", classname=f"{shelf}.{case.family}", name=case.id, time=f"{seconds:.1f}")
    properties = SubElement(test, "properties")
    for tool, score in case.tools.items():
        for name, value in score.model_dump(exclude={"alarms"}, exclude_defaults=True).items():
            SubElement(properties, "property", name=f"{tool}.{name}", value=str(value))
    if case.status in _TAGS:
        lines = [line for failure in case.failures for line in (failure.log, *failure.log_tail.splitlines())]
        SubElement(test, _TAGS[case.status], message=plain(case.reason or "")).text = "\n".join(
            map(plain, lines)
        )
    return test
