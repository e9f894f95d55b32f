"""This module holds the exceptions that users are meant to see."""


class MixQError(Exception):
    """This error means bad input, or a request that this machine can't serve. The message names the cause."""


class BudgetError(MixQError):
    """This error means that no way of quantizing the model stays within the accuracy budget."""
