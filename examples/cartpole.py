"""Learn CartPole with numpy alone: REINFORCE through a vector env, scored by whole episodes in the shard."""

import numpy as np

import shardgym as sg

SHARD = {"name": "cartpole", "backend": "gymnasium", "env_id": "CartPole-v1", "num_envs": 32, "replicas": 2}
# About the spread of each observation, so that one learning rate suits all four weights.
SCALE = np.array([1.0, 0.5, 0.05, 0.5])
DISCOUNT = 0.99
LEARNING_RATE = 0.4
STEPS_PER_UPDATE = 200
UPDATES = 25


def act(observation, weights):
    """The likelier action. This runs in the replicas."""
    return int(observation / SCALE @ weights > 0)


def score(gym, weights):
    rows = [{"seed": 1000 + n, "policy": act, "policy_kwargs": {"weights": weights}} for n in range(20)]
    # `value` raises for a failed episode, so none can pass for a low return.
    return np.mean([out.value["reward"] for out in gym.run_rollouts(rows, timeout=60)])


def policy_gradient(envs, observations, weights, rng):
    """Step the envs for a while. Returns the gradient, how often a pole fell, and where the envs now are."""
    directions, rewards, ends = [], [], []
    for _ in range(STEPS_PER_UPDATE):
        features = observations / SCALE
        chance_of_right = 1 / (1 + np.exp(-features @ weights))
        actions = (rng.random(envs.num_envs) < chance_of_right).astype(int)
        observations, reward, terminated, truncated, _ = envs.step(actions)
        directions.append((actions - chance_of_right)[:, None] * features)
        rewards.append(reward)
        ends.append((terminated, truncated))

    # An episode that is cut short, by the time limit or by this batch's end, is valued as if it went on.
    endless = 1 / (1 - DISCOUNT)
    returns, ahead = np.empty((STEPS_PER_UPDATE, envs.num_envs)), endless
    for t in reversed(range(STEPS_PER_UPDATE)):
        terminated, truncated = ends[t]
        returns[t] = ahead = rewards[t] + DISCOUNT * np.select([terminated, truncated], [0, endless], ahead)
    advantages = returns - returns.mean(axis=1, keepdims=True)
    falls = sum(terminated.sum() for terminated, _ in ends)
    return np.einsum("te,tew->w", advantages, np.array(directions)), falls, observations


def main():
    rng = np.random.default_rng(0)
    weights = np.zeros(4)
    with sg.build_sharded_gym_actors({"shards": [SHARD]}) as gym:
        print(f"Mean return before training: {score(gym, weights):.1f}")
        envs = gym.vector_env("cartpole", autoreset_mode="SameStep")
        observations, _ = envs.reset(seed=0)
        for update in range(UPDATES):
            gradient, falls, observations = policy_gradient(envs, observations, weights, rng)
            print(f"update {update}: {falls} falls in {STEPS_PER_UPDATE * envs.num_envs} steps")
            if not falls:
                break
            weights += LEARNING_RATE * gradient / np.linalg.norm(gradient)
        envs.close()
        print(f"Mean return after training: {score(gym, weights):.1f} of 500")


if __name__ == "__main__":
    main()
