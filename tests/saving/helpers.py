from tests import envs


def tiny(cls, env, **settings):
    """With so few updates, plain torch is quicker than making native code."""
    return envs.tiny(cls, env, **{"shortcuts": False} | settings)
