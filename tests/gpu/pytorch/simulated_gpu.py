"""For scripts on the simulated GPU. Its torch.cuda works as a real one's does."""

import contextlib
import ctypes

import torch


def seed(number):
    """Of the order in which the streams run."""
    ctypes.CDLL(None).sim_seed(ctypes.c_long(number))


def work_on_the_default_stream():
    """A count of all that was ever queued there."""
    return ctypes.CDLL(None).sim_stream_length(None)


@contextlib.contextmanager
def side_stream():
    outer, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(outer)
    with torch.cuda.stream(side):
        yield
    outer.wait_stream(side)
