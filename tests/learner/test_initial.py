import numpy as np
import pytest
from scripted import demonstrations

import callboard
from callboard import InputError


def actions(policy):
    width = policy.spec.spaces.features[0].size
    return policy.act(np.random.default_rng(0).normal(size=(50, width)))


def clone(train, env, **settings):
    return train(
        env, "gan-bc", dataset=demonstrations(env), updates=30, learning_rate=0.01, tau=1, **settings
    )


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_ppo_begins_as_the_clone_and_holds_it_while_the_critic_warms_up(train, env, shared):
    earlier = clone(train, env)
    held, freed = (
        train(env, init_from=earlier.folder, shared=shared, critic_warmup=steps) for steps in (300, 100)
    )
    assert held.summary["updates"] > 0 and np.ptp(actions(earlier.policy)) > 0
    np.testing.assert_allclose(actions(held.policy), actions(earlier.policy), atol=1e-5)
    assert (freed.policy.arrays["head.weight"] != earlier.policy.arrays["head.weight"]).any()
    assert (freed.policy.arrays["inputs.0.mean"] == earlier.policy.arrays["inputs.0.mean"]).all()
    again = callboard.train("ppo", config=freed.folder / "config.toml", actors=0, device="cpu", quiet=True)
    assert again.policy.sha256 == freed.policy.sha256


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "ddqn", "gan-bc"])
def test_any_policy_goes_into_its_own_algorithm(train, algorithm):
    env = "CartPole-v1" if algorithm == "ddqn" else "Pendulum-v1"
    data = {"dataset": list(demonstrations(env))} if algorithm == "gan-bc" else {}
    earlier = train(env, algorithm, activation="leaky_relu", **data).policy
    later = train(env, algorithm, init_from=earlier, seed=1, learning_rate=1e-12, **data).policy
    for name in earlier.arrays.keys() - {"distribution.epsilon"}:
        np.testing.assert_allclose(later.arrays[name], earlier.arrays[name], atol=1e-6)


@pytest.mark.parametrize(
    ("env", "algorithm", "settings", "message"),
    [
        ("Acrobot-v1", "ppo", {}, r"has observation real \(4,\).* This run has observation real \(6,\)"),
        ("CartPole-v1", "ppo", {"hidden": [5]}, r"has hidden \(64, 64\), and this run has \(5,\)"),
        ("CartPole-v1", "ddqn", {}, "gives a distribution over actions, and this run needs Q-values"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused_with_both_shapes(train, env, algorithm, settings, message):
    with pytest.raises(InputError, match=message):
        train(env, algorithm, init_from=train().folder, **settings)


def test_a_clone_whose_bounds_came_from_narrow_data_is_refused(train):
    narrow = [{"observations": np.eye(3), "actions": np.float32([[0], [0.5], [1]])}]
    with pytest.raises(InputError, match=r"from 0.* to 1.* This run .* from -2.* to 2"):
        train("Pendulum-v1", init_from=train(None, "gan-bc", dataset=narrow).folder)
