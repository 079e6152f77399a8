"""The error that makes a model train as the user's own module, without a graph."""


class Uncapturable(BaseException):
    """Raised when a graph would not do what the model does. The text says why, with the user's line.

    It is raised from inside the user's forward pass, and is no Exception so that their handlers
    let it through.
    """
