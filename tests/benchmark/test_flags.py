"""torch's precision flags, under both of its APIs."""

import subprocess
import sys

# A process of its own, since no call returns cuDNN's flag to the state in which it starts.
PROGRAM = """
import itertools, os, traceback, torch
from bconv.benchmark.setting import Setting
from bconv.benchmark.flags import torch_flags

b = torch.backends
FLAGS = b, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn, b.mkldnn.matmul

def older():
    for read in ("b.cudnn.allow_tf32", "b.cuda.matmul.allow_tf32",
                 "torch.get_float32_matmul_precision()", "b.cudnn.benchmark"):
        try:
            yield eval(read)
        except RuntimeError:
            yield "mixed"

def state():
    # What each flag says now, and what it would say after a change at the top.
    top, seen = b.fp32_precision, []
    for b.fp32_precision in (top, "ieee", "tf32", "none", top):
        seen.append([*(flag.fp32_precision for flag in FLAGS), *older()])
    return seen

def attempt(start, precision):
    exec(start)
    before = state()
    try:
        with torch_flags(Setting("cuda", precision)):
            wanted = "tf32" if precision == "tf32" else "ieee"
            assert b.cudnn.conv.fp32_precision == b.cuda.matmul.fp32_precision == wanted
            assert b.cuda.matmul.allow_tf32 == (wanted == "tf32") and b.cudnn.benchmark
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert state() == before, (start, precision)

STARTS = [
    "",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "b.fp32_precision = b.cudnn.fp32_precision = b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'; b.cuda.matmul.fp32_precision = 'tf32'",
    "b.mkldnn.set_flags(_fp32_precision='bf16')",
    "b.cudnn.allow_tf32 = False; b.cuda.matmul.allow_tf32 = True",
    "b.cudnn.allow_tf32 = b.cudnn.benchmark = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('medium'); b.cuda.matmul.allow_tf32 = False",
]
for arguments in itertools.product(STARTS, ["tf32", "float32"]):
    if not os.fork():
        try:
            attempt(*arguments)
            print("restored", flush=True)
        except Exception:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""


def test_a_precision_takes_effect_and_is_undone_exactly():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.stdout.split() == ["restored"] * 20, result.stderr
