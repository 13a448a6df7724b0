"""The hierarchical agent on the stream, with nothing against forgetting. It needs: pip install .

python examples/hierarchical_stream.py --seed 1
"""

from typing import Any

import gymnasium as gym
import numpy as np
import ppo_hierarchical as ppo
import torch
import tyro
from mp_ppo.stream import Stream

SETTINGS = ppo.Args(env_ids=("MiniGrid-DoorKey-5x5-v0",))  # the task only shows it the actions


def navigator(env: gym.Env) -> Any:
    ppo.prepare_world(SETTINGS, env.unwrapped)
    return ppo.Navigator(ppo.GridView(env, SETTINGS), SETTINGS)


class Args(Stream):
    def play(self, env: gym.Env, policy: Any, layout: int) -> tuple[float, bool]:
        """A choice takes several steps, so the return is summed beneath the navigator."""
        recorded = gym.wrappers.RecordEpisodeStatistics(env)
        super().play(navigator(recorded), policy, layout)
        return recorded.episode_returns, recorded.episode_returns > 0


def main() -> None:
    args = tyro.cli(Args)
    torch.set_num_threads(1)
    ppo.seed_libraries(ppo.derive_seed(args.seed, "weights"))
    rng = np.random.default_rng(ppo.derive_seed(args.seed, "actions and minibatches"))
    agent = ppo.Agent(SETTINGS).eval()
    optimizer = torch.optim.Adam(agent.parameters(), SETTINGS.learning_rate, eps=1e-5, fused=True)

    @torch.no_grad()
    def policy(graph: np.ndarray) -> Any:
        return rng.gumbel(agent(graph[None])[0][0]).argmax()

    for phase in args.phases(policy, agent.state_dict(), told="nothing, but walking is given"):
        envs = [navigator(phase.make_env()) for _ in range(SETTINGS.num_envs)]
        graphs = [env.reset()[0] for env in envs]
        left = phase.steps
        while left > 0:
            batch, _, steps = ppo.collect_rollout(SETTINGS, agent, envs, graphs, left, rng)
            ppo.update(SETTINGS, agent, optimizer, batch, rng)
            left -= steps


if __name__ == "__main__":
    main()
