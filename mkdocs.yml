site_name: sb3-extra
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options: {warnings: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Algorithms:
      - SDAC: sdac.md
      - The DQN family: dqn.md
      - A3C: a3c.md
      - REINFORCE: reinforce.md
      - Recipes for DDPG and A2C: recipes.md
  - Using them:
      - Environments: environments.md
      - Watching a run: watching.md
      - It didn't learn: troubleshooting.md
      - Coming from SB3: sb3.md
      - Saving and resuming: saving.md
      - Several agents: agents.md
      - Logged data: logged_data.md
      - Memory: memory.md
      - Risk: risk.md
      - Command line: cli.md
      - Which is better?: compare.md
      - Configs: configs.md
      - Tuning: tuning.md
      - Scaling out: scaling.md
  - Results: results.md
  - API reference: api.md
  - Architecture: architecture.md
