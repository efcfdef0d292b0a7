"""Evaluate a PushT policy that a daemon serves. It needs `pip install gym-pusht`.

python examples/pusht.py [ENDPOINT] [EPISODES]
"""

import sys

import gymnasium

from taktd.robots import Client, Controller


def main(endpoint: str = "tcp://127.0.0.1:5555", episodes: str = "10") -> None:
    env, successes = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos"), 0
    with (
        Client(endpoint, timeout_s=600) as client,
        Controller(client, mode="sync", clock="steps", policy_hz=10, action_space="absolute") as controller,
    ):
        for seed in range(int(episodes)):
            controller.reset(seed=seed)
            (seen, info), best, is_over = env.reset(seed=seed), 0.0, False
            while not is_over:
                command = controller.step({"observation.image": seen["pixels"], "observation.state": seen["agent_pos"]})
                if command.latched:
                    sys.exit(command.detail)
                seen, reward, terminated, truncated, info = env.step(command.action)
                best, is_over = max(best, float(reward)), terminated or truncated
            successes += info["is_success"]
            print(f"Episode {seed}: best reward {best:.3f}")
    print(f"{successes} of {episodes} episodes succeeded.")


if __name__ == "__main__":
    main(*sys.argv[1:])
