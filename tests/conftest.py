import torch as th
from hypothesis import settings

th.set_num_threads(1)
settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
