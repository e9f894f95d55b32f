"""The one exception that users are meant to see."""


class MixQError(Exception):
    """Bad input, or a request that this machine can't serve. The message names the cause."""


class BudgetError(MixQError):
    """No way of quantizing the model stays within the accuracy budget."""
