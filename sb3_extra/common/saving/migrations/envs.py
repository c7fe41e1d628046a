"""The steps for what a model stores of its environment's spaces and masks, and for the environments in checkpoints."""

from sb3_extra.common.saving.migrations.chain import SavedModel, step


@step(2, SavedModel)
def _adapter(saved: SavedModel) -> None:
    """Format 2 took pictures and Atari games as they came, and only the DQN family found masks, in a method."""
    data = saved.data
    data.pop("_has_hinted_at_masks", None)
    data["_found_masks"] = "method" if data.pop("_uses_masks") and data["action_masks"] is None else None
    data |= {"image_size": False, "_own_picture_space": None, "_preprocesses_atari": False, "_has_narrow_cnn": False}
