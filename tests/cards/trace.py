"""What a rank asked of its stand-in driver, in the order in which the host asked it."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

KERNEL = re.compile(
    r"_Z(?!NK?2ge)|cublasGemm|cudnn(Softmax|OpTensor|ReduceTensor|Activation(For|Back)ward)|curandGenerate|cu(da)?Launch"
    r"|aclop:|aclnn(?!\w*GetWorkspaceSize)"
)
PRODUCT = re.compile(r"cublasGemm|aclnn(Matmul|BatchMatMul|Mm|Addmm|Gemm|Baddbmm)\b|aclop:(Batch)?MatMul")
COLLECTIVE = re.compile(r"(AllReduce|AllGather|ReduceScatter|Broadcast) ")


@dataclass(frozen=True)
class Trace:
    """A line is a call's name and its details. A collective's are its type and the bytes that the rank puts in."""

    lines: tuple[str, ...]

    @classmethod
    def read(cls, folder, rank=0):
        return cls(tuple(Path(folder, f"rank{rank}.txt").read_text().splitlines()))

    def matching(self, pattern):
        return [line for line in self.lines if re.match(pattern, line)]

    @property
    def launches(self):
        return self.matching(KERNEL)

    @property
    def products(self):
        return self.matching(PRODUCT)

    @property
    def faults(self):
        """Calls that the stand-in takes, but a real card would not.

        Before MindSpore 2.9, a GPU's Select of unequal shapes leaves most of its result unwritten. Ascend has no
        float64 but on its slow AI CPU.
        """
        return sorted(set(self.matching(r"_Z\d+CalSelectBroadcast|.* f64\[")))

    @property
    def aclop_calls(self):
        """Launches of Ascend operators that CANN compiles at first use, where others are prebuilt."""
        return self.matching("aclop:")

    @property
    def uploads(self):
        return self.matching("upload ")

    @property
    def waits(self):
        return self.matching(r"\w*Synchronize")

    @property
    def collectives(self):
        return self.matching(COLLECTIVE)

    @property
    def collective_bytes(self):
        return sum(int(line.split()[-1]) for line in self.collectives)

    @property
    def products_after_first_all_reduce(self):
        """In one step's trace: above 0 if an all-reduce starts before the backward pass has ended."""
        first = self.lines.index(self.matching("(AllReduce|ReduceScatter) ")[0])
        return len(Trace(self.lines[first:]).products)

    def kernel_counts(self):
        return Counter(line.split()[0] for line in self.launches)
