"""Patching transformers' code, and checking that stock's then runs."""

import functools
import warnings

import torch

from tests.helpers.support import assert_same_gradients, assert_same_output, loss_after_backward


def halved(function):
    """A patch as people write one: it has the name, the module and the signature of what it wraps."""

    @functools.wraps(function)
    def patch(*args, **kwargs):
        result = function(*args, **kwargs)
        if isinstance(result, tuple):
            return (result[0] / 2, *result[1:])
        return result / 2 if isinstance(result, torch.Tensor) else result

    return patch


def assert_stocks_step_with_one_warning(stock, ours, batch, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss_after_backward(ours, batch)
        loss = loss_after_backward(ours, batch)
    assert_same_output(loss, loss_after_backward(stock, batch))
    assert_same_gradients(ours, stock)
    (message,) = [str(own.message) for own in caught if "mlmfast" in str(own.message)]
    assert reason in message
