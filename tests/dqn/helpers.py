import types

from sb3_extra.dqn.update import update


def loss_and_errors(model, batch):
    """Of one update, with no step taken."""
    result = update(model.policy, types.SimpleNamespace(minimize=lambda *_: None), model._update_settings, batch)
    return result.metrics["loss"].item(), result.errors
