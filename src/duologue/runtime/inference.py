"""The conditions that every model step runs under."""

import functools
from collections.abc import Callable
from typing import Any

import threadpoolctl
import torch


@functools.cache
def _openmp() -> list[Any]:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers


def inference[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """No autograd, and torch's small operators stay on the calling thread.

    Its OpenMP workers would go on spinning on the cores that our kernels need. The limit holds
    for this thread and this call only.
    """

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        threads = torch.get_num_threads()
        for library in _openmp():
            library.set_num_threads(1)
        try:
            with torch.inference_mode():
                return function(*args, **kwargs)
        finally:
            for library in _openmp():
                library.set_num_threads(threads)

    return run
