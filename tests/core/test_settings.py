import pickle

import numpy as np
import pytest

from callboard import PPO, InputError
from callboard.core.experiment import Experiment
from callboard.core.settings import given


@pytest.mark.parametrize("steps", [1_000_000, 1e6, "1e6", "1_000_000", np.int64(10**6)])
def test_whole_numbers_as_people_write_them(steps):
    assert repr(Experiment(steps=steps).steps) == "1000000"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gamma": 1.01}, "gamma must be at most 1; got 1.01"),
        ({"learning_rate": 0}, "learning_rate must be above 0"),
        ({"learning_rate": "nan"}, "finite number"),
        ({"epochs": 2.5}, "whole number"),
        ({"epochs": True}, "whole number"),
        ({"epochs": None}, "whole number"),
        ({"epochs": 10**400}, "whole number"),
        ({"hidden": [64, 0]}, "hidden must be at least 1"),
        ({"shared": "no"}, "true or false"),
        ({"activation": "gelu"}, "one of tanh, relu"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
    ],
)
def test_bad_values_are_named(values, message):
    with pytest.raises(InputError, match=message):
        PPO(**values)


def test_a_value_that_equals_the_default_still_counts_as_given():
    ppo = pickle.loads(pickle.dumps(PPO(gamma=PPO().gamma, hidden=[8, 8])))
    assert given(ppo) == {"gamma": PPO().gamma, "hidden": (8, 8)}
