"""What an update returns."""

from typing import NamedTuple

import torch as th


class UpdateResult(NamedTuple):
    """What one update found. The next update may write into the same tensors."""

    #: Scalars by name, whose means are logged.
    metrics: dict[str, th.Tensor]
    #: (batch,): the error of each item, which sets its priority. None if the batch has no weights.
    errors: th.Tensor | None = None
    #: (batch,): whether each action is one that the policy would not take now. An n-step return ends before such an action.
    off_policy: th.Tensor | None = None
