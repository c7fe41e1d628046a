"""Activation functions by name."""

from torch import nn

from sb3_extra.common.checks import check_choice


class Softmax(nn.Softmax):
    """Over the features. Without a ``dim``, torch guesses one, and guesses the wrong one for stacked critics."""

    def __init__(self) -> None:
        super().__init__(dim=-1)


class LogSoftmax(nn.LogSoftmax):
    """Over the features, like :class:`Softmax`."""

    def __init__(self) -> None:
        super().__init__(dim=-1)


ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "softplus": nn.Softplus,
    "sigmoid": nn.Sigmoid,
    "logsigmoid": nn.LogSigmoid,
    "softmax": Softmax,
    "logsoftmax": LogSoftmax,
}
_WITH_DIM: dict[type, type[nn.Module]] = {nn.Softmax: Softmax, nn.LogSoftmax: LogSoftmax}


def get_activation(activation: str | type[nn.Module]) -> type[nn.Module]:
    """The module class for a class, or for a name in any letter case, with or without underscores."""
    if not isinstance(activation, str):
        return _WITH_DIM.get(activation, activation)
    spellings = {name.replace("_", ""): name for name in ACTIVATIONS}
    name = spellings.get(activation.strip().lower().replace("_", ""), activation)
    check_choice("activation_fn", name, ACTIVATIONS)
    return ACTIVATIONS[name]
