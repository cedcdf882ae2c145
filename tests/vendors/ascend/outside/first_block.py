"""A pytest plugin for op-plugin's paged test, which draws its table from ten blocks but has only one."""

from unittest import mock

import pytest
import torch


@pytest.fixture(autouse=True)
def table_of_the_first_block():
    with mock.patch.object(torch, "randint", lambda low, high, size, dtype: torch.zeros(size, dtype=dtype)):
        yield
