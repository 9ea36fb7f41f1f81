"""Choose which cases of a test marked `sample(count)` run by default. The others are marked `slow`."""

import zlib
from collections import Counter, defaultdict


def mark_unsampled_cases(items):
    cases_by_test = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sample"):
            cases_by_test[item.nodeid.partition("[")[0], *marker.args].append(item)
    for (_, count), cases in cases_by_test.items():
        # The order is the same in every run, but differs between tests, so that they sample different agents.
        cases.sort(key=lambda case: zlib.crc32(case.name.encode()))
        use_counts = Counter()
        for _ in range(min(count, len(cases))):
            chosen = min(cases, key=lambda case: sum(use_counts[each] for each in list_parameters(case)))
            use_counts.update(list_parameters(chosen))
            cases.remove(chosen)
        for case in cases:
            case.add_marker("slow")


def list_parameters(case):
    return [(name, repr(value)) for name, value in case.callspec.params.items()]
