site_name: sb3-extra
theme: readthedocs
nav:
  - Home: index.md
  - Algorithms:
      - SDAC: sdac.md
      - The DQN family: dqn.md
      - A3C: a3c.md
      - REINFORCE: reinforce.md
      - Recipes for DDPG and A2C: recipes.md
  - Using them:
      - Coming from SB3: sb3.md
      - Saving and resuming: saving.md
      - Command line: cli.md
      - Configs: configs.md
      - Tuning: tuning.md
      - Scaling out: scaling.md
  - Results: results.md
  - Architecture: architecture.md
