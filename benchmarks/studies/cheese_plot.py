"""Draw what SDAC believes on trap cheese, for docs/sdac.md.

python -m benchmarks.studies.cheese_plot
"""

from benchmarks.envs import TrapCheese
from benchmarks.records import DOCS
from sb3_extra import SDAC

if __name__ == "__main__":
    env = TrapCheese()
    SDAC("MlpPolicy", env, seed=0).learn(3000).plot_distributions(env.reset()[0]).savefig(DOCS / "sdac.png", dpi=80)
