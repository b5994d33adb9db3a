"""Profiles a training step of Bimpala. Its arguments are a device, a precision and a path.

Prints the slowest kernels, and saves a trace there that Perfetto opens.
"""

import sys

from torch.profiler import profile

from bconv.benchmark.flags import choose_setting
from bconv.benchmark.gpu_catalogue import gpu_cases
from bconv.benchmark.plain import BCONV


def main(device: str, precision: str, trace: str) -> None:
    setting = choose_setting(device, precision)
    run = gpu_cases(setting)["bimpala"].job(BCONV).run
    run()  # compiles and chooses
    with profile() as profiler:
        run()
    order = "self_device_time_total" if setting.on_gpu else "self_cpu_time_total"
    print(profiler.key_averages().table(order, row_limit=40, max_name_column_width=60))
    profiler.export_chrome_trace(trace)


if __name__ == "__main__":
    main(*sys.argv[1:])
