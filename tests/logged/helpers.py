import copy

import numpy as np


def play(env, n_episodes, policy=None, seed=0):
    """Episodes of a Gymnasium environment, by default with random actions."""
    env.action_space.seed(seed)
    episodes = []
    for index in range(n_episodes):
        obs, done, episode = env.reset(seed=seed + index)[0], False, []
        while not done:
            action = env.action_space.sample() if policy is None else policy(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            episode.append(copy.deepcopy((obs, action, reward, next_obs, terminated, truncated)))
            obs, done = next_obs, terminated or truncated
        episodes.append(episode)
    return episodes


def logged(model):
    """All the demonstrations as one batch, in their order."""
    buffer = model._replay.demonstrations.buffer
    return buffer.transitions(np.arange(buffer.size()))
