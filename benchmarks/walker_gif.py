"""Train SDAC on BipedalWalker until it scores 300, and film it for the README.

python -m benchmarks.walker_gif
"""

import tempfile

import gymnasium as gym
from PIL import Image

from benchmarks import run
from benchmarks.agents import build
from benchmarks.measure import FRESH_SEED, Meter
from benchmarks.report import DOCS
from benchmarks.tasks import TASKS
from sb3_extra.zoo.run.video import render_off_screen

TASK, AGENT, SEED, N_STEPS, STEPS_PER_FRAME = "BipedalWalker-v3", "zoo.sdac", 2, 330, 3


def main() -> None:
    render_off_screen()
    spec = run.make_spec(run.parse(["--agent", AGENT, "--task", TASK]), TASK, SEED, AGENT)
    with tempfile.TemporaryDirectory() as scratch:
        agent = build(AGENT, TASK, TASKS[TASK], SEED, {}, scratch)
        agent.model.learn(spec["steps"], Meter(agent, spec))
    env, frames = gym.make(TASK, render_mode="rgb_array"), []
    obs, _ = env.reset(seed=FRESH_SEED)
    for step in range(N_STEPS):
        obs, *_ = env.step(agent.model.predict(obs, deterministic=True)[0])
        if step % STEPS_PER_FRAME == 0:
            frames.append(Image.fromarray(env.render()).crop((0, 120, 600, 400)).resize((420, 196)).quantize(16))
    duration = 1000 * STEPS_PER_FRAME // env.metadata["render_fps"]
    frames[0].save(DOCS / "walker.gif", save_all=True, append_images=frames[1:], duration=duration, loop=0)


if __name__ == "__main__":
    main()
