"""The paper's domain switch as a task, for scripts that have none: envs.switched:Switched-v0.

It is Empty-8x8 without its mission. @prob=1 relabels every episode and @prob=0 none. With
@unseen=True each episode gets new labels.
"""

import gymnasium as gym
from minigrid.envs import EmptyEnv
from minigrid.wrappers import ImgObsWrapper

from ppo_gnn_domain import Args, DomainSwitch


def switched(prob: float = Args.switch_prob, unseen: bool = False) -> gym.Env:
    env = ImgObsWrapper(EmptyEnv(size=8))
    return DomainSwitch(env, None, 1) if unseen else DomainSwitch(env, Args.relabel, prob)


gym.register("Switched-v0", "envs.switched:switched")
