"""A pytest plugin for bench/gpu.py, with which no test can take another's result with it.

A failure is logged at once, as the run may be cut short before its summary. A worker that hangs, or
whose GPU has faulted, ends itself, and pytest-xdist starts another.
"""

import faulthandler
import os
from collections.abc import Iterator
from typing import Any

import pytest
import torch

SECONDS_EACH = 120
_log = open(os.environ["GSL_TEST_LOG"], "a", buffering=1)  # noqa: SIM115 (open to the end)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol() -> Iterator[None]:
    faulthandler.dump_traceback_later(SECONDS_EACH, exit=True, file=_log)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Iterator[Any]:
    report: Any = yield
    if report.failed:
        _log.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n")
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            os._exit(3)
    return report
