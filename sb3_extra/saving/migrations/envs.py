"""The steps for what a model stores of its environment's spaces and masks, and for the environments in checkpoints."""

from typing import Any

import numpy as np

from sb3_extra.saving.migrations.chain import SavedModel, step


@step(2, SavedModel)
def _adapter(saved: SavedModel) -> None:
    """Format 2 took pictures and Atari games as they came, and only the DQN family found masks, in a method."""
    data = saved.data
    data.pop("_has_hinted_at_masks", None)
    data["_found_masks"] = "method" if data.pop("_uses_masks") and data["action_masks"] is None else None
    data |= {"image_size": False, "_own_picture_space": None, "_preprocesses_atari": False, "_cnn_width": None}
    data["_agents"] = ()


@step(2, "sb3_extra.common.envs.idle.TrueTransitions")
def _waiting_transitions(attributes: dict[str, Any]) -> None:
    """Masks and a memory's state travelled in the infos, which are the last ring, and now have a ring before that."""
    if len(rings := attributes["rings"]) != 6:
        return

    def ring_of(key: str) -> np.ndarray | None:
        # An idle step's slot has never been given, so any value will do there.
        first = next((info[key] for info in rings[-1].flat if key in info), None)
        return None if first is None else np.array([[info.get(key, first) for info in row] for row in rings[-1]])

    pairs, memory = ring_of("action_mask_pair"), ring_of("memory_state")
    extras = {} if pairs is None else {"masks": pairs[..., 0, :], "next_masks": pairs[..., 1, :]}
    rings.insert(5, extras | ({} if memory is None else {"memory": memory}))
