"""A Cell that returns its compiler's memory to the system. Importing this module imports MindSpore."""

import ctypes

from mindspore import nn


class LargeGraph(nn.Cell):
    """Compiling one frees hundreds of megabytes, which glibc would keep and MindSpore's own allocator cannot use."""

    trimmed = False

    def compile(self, *inputs: object, **named: object) -> None:
        super().compile(*inputs, **named)
        if not self.trimmed and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)
        self.trimmed = True
