"""A3C with every gradient held back for a number of updates, as on a cluster with that many more workers. It needs fork.

python -m benchmarks.run --agent benchmarks.studies.staleness.DelayedA3C --task CartPole-v1 --set delay=32 --label 32
"""

from collections import deque
from typing import Any
from unittest import mock

from sb3_extra import A3C
from sb3_extra.a3c.store import Applier, Update


class DelayedA3C(A3C):
    """Has one worker, so the delay is all the staleness that there is, and a seed repeats the run."""

    def __init__(self, *args: Any, delay: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, n_workers=1, start_method="fork", **kwargs)
        self.delay = delay

    def _learn(self, *args: Any, **kwargs: Any) -> None:
        waiting: deque[Update] = deque()
        apply = Applier.apply

        def apply_late(applier: Applier, worker: int, update: Update) -> int:
            waiting.append(update._replace(gradient=update.gradient.copy()))
            return apply(applier, worker, waiting.popleft()) if len(waiting) > self.delay else 0

        with mock.patch.object(Applier, "apply", apply_late):
            super()._learn(*args, **kwargs)
