import json

import benchmarks.memory_tasks  # noqa: F401 (It registers the task.)
import sb3_extra


def test_a_policy_with_memory_plays_alike_in_every_command(cli):
    task = "--algo sdac --env PendulumNoVelocity-v0 --env-kwargs max_episode_steps:8"
    cli(f"train {task} -n 24 --eval-episodes 2 -params policy:MlpLstmPolicy learning_starts:8 batch_size:4 burn_in:2")
    path = "logs/sdac/PendulumNoVelocity-v0_1/PendulumNoVelocity-v0.zip"
    model = sb3_extra.load(path)
    assert model.burn_in == 2 and model.predict(model.observation_space.sample())[1] is not None
    returns = json.loads(cli("eval --load-final --episodes 2 --json"))["returns"]
    assert json.loads(cli(f"eval {path} --episodes 2 --json"))["returns"] == returns
    assert f"Episode 1: return {returns[0]:.2f}" in cli("enjoy --load-final --no-render -n 16")
