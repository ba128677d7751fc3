"""What `bad_step` adds to a good step."""

import statistics
import tempfile

from workloads import TorchWorkload, cpu_seconds

import trainprobe


def added(size, shape, clip, settings, pairs=12, steps=12):
    """The cost hardly depends on the batch, so it is timed on a few tokens, where little noise hides it."""
    workload = TorchWorkload(size, clip=clip)

    def seconds(**more):
        given = {"strict": True, **settings, **more}
        with (
            tempfile.TemporaryDirectory() as out,
            trainprobe.attach(workload.model, workload.optimizer, out=out, **given),
        ):
            workload.step(), workload.step()
            return statistics.median(cpu_seconds(workload.step) for _ in range(steps))

    gain = statistics.median(seconds(bad_step="explain") - seconds() for _ in range(pairs))
    step = min(cpu_seconds(lambda: workload.step(tuple(shape))) for _ in range(2))
    return {"ms added": 1e3 * gain, "ms a step": 1e3 * step, "% of a judged step": 100 * gain / step}
