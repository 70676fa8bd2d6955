"""For how long a server's device is idle between two jobs of its queue.

    python benchmarks/queue_gap.py /tmp/flux/model [--device cuda:0] [--steps 28]

gpu_picture.py leaves that folder. A gap runs from when one job's pixels have reached the host until the next job's
first network is called. The jobs come through A1111's route, so they have previews, and each has a new prompt.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

from fastapi.testclient import TestClient

from sdrt.runtime.devices.device import Device
from sdrt.runtime.traced import Traced
from sdrt.server import app, library, monitoring, orders, service


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--jobs", type=int, default=8)
    arguments = parser.parse_args()

    marks: list[tuple[str, float]] = []

    def marking(owner: type, name: str, at_end: bool) -> Any:
        original = getattr(owner, name)

        def call(*given: Any) -> Any:
            start = time.perf_counter()
            result = original(*given)
            marks.append((name, time.perf_counter() if at_end else start))
            return result

        return mock.patch.object(owner, name, call)

    settings = {"width": arguments.side, "height": arguments.side, "steps": arguments.steps}
    models = library.Library(arguments.model, {}, {"device": arguments.device})
    limits = service.Limits(arguments.jobs, arguments.side, 1, 1, 1)
    served = service.Service(models, [orders.Worker(models)], orders.Start(settings), limits, monitoring.Monitor())
    with TestClient(app.make_app(served, None, ["testserver"], [])) as client, ThreadPoolExecutor(99) as pool:

        def post(number: int) -> None:
            client.post("/sdapi/v1/txt2img", json={"prompt": f"a red kite, number {number}"}).raise_for_status()

        post(0)
        with (
            marking(Traced, "run", False),
            marking(Device, "download", True),
            marking(orders.Generate, "carry_out", True),
        ):
            list(pool.map(post, range(1, arguments.jobs + 1)))
    served.pool.close()

    ends = [index for index, (name, _) in enumerate(marks) if name == "carry_out"]
    gap = statistics.median(marks[index + 1][1] - marks[index - 1][1] for index in ends[:-1])
    picture = (marks[ends[-1]][1] - marks[ends[0]][1]) / (len(ends) - 1)
    print(f"idle for {gap * 1e3:.1f} ms between pictures of {picture:.3f} s: {gap / picture:.2%}")


if __name__ == "__main__":
    main()
