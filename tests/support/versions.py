"""For tests that also run on the lowest versions of our dependencies, which lack some features.

A skipped test fails in CI, so leave such a case out of the parameters, or don't define the test.
"""

import re
from importlib.metadata import version


def release_of(distribution):
    """The installed version as a tuple of numbers, to compare with one such as (0, 137)."""
    return tuple(map(int, re.match(r"\d+(\.\d+)*", version(distribution))[0].split(".")))


# Since 8.2, click's result has `stdout`, `stderr` and the two together as `output`. Before that, one had to choose.
KEEPS_STREAMS_APART = release_of("click") >= (8, 2)
