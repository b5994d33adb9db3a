"""torch's precision flags neither reach a spectrum nor are changed by one."""

import subprocess
import sys

# In a process of its own, since the flags cannot be put back.
SCRIPT = """
import torch, bconv
from torch.overrides import TorchFunctionMode

backends = torch.backends
owners = [backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn]
owners += [backends.mkldnn.conv, backends.mkldnn.matmul]

def flags():
    return [owner.fp32_precision for owner in owners]

class Watch(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert flags() == before, function
        products = ("matmul", "mm", "bmm", "tensordot", "einsum", "linear")
        if backends.mkldnn.conv.fp32_precision == "tf32":
            products += ("conv2d", "conv_transpose2d")
        if function.__name__ in products:
            assert args[0].dtype == torch.float64, function
        return function(*args, **(kwargs or {}))

def work():
    for layer in (bconv.FCBilinear(40, 8), bconv.FCBilinear(3, 8)):
        directions = torch.randn(5, 8)
        s = bconv.decompose(layer, directions)
        bconv.b_sym(layer, directions), bconv.keep_filters(layer, 1, s)
        bconv.form_similarity(s, s), bconv.form_similarity(s, s, pairwise=True)
        bconv.eigenvalue_similarity(s, s, pairwise=True)
    bconv.decompose(bconv.FCBilinear(280, 70), torch.randn(1, 70), top=1)
    bconv.decompose(bconv.BConv2D(6, 8, 3), torch.randn(1, 8, 3, 3), top=1)

backends.fp32_precision = "ieee"
inherited = flags()
backends.fp32_precision = "tf32"
before = flags()
with Watch():
    work()
backends.fp32_precision = "ieee"
assert flags() == inherited, flags()

torch.set_float32_matmul_precision("medium")
backends.cuda.matmul.fp32_precision = "ieee"  # a mix, in which reading the older flags raises
before = flags()
with Watch():
    work()
assert flags() == before
"""


def test_the_flags_are_never_set_and_no_product_is_lowered():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
