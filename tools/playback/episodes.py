"""Play a saved agent with its own script, and note what happens in each episode."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from minigrid.minigrid_env import MiniGridEnv

from playback import choices
from playback.film import Moment, map_panel, packed


class Outcome(gym.Wrapper):
    """Keeps what is to be said of one episode, whichever release's script plays it."""

    def __init__(self, env: gym.Env, layout: int | None, is_filmed: bool) -> None:
        super().__init__(env)
        self.layout = layout
        self.is_filmed = is_filmed
        self.moments: list[Moment] = []

    def mappers(self) -> Iterator[gym.Env]:
        env = self.env
        while isinstance(env, gym.Wrapper):
            if {"cells", "walked", "heading"} <= vars(env).keys():  # that of the recipe `map`
                yield env
            env = env.env

    def film(self, view: np.ndarray) -> None:
        if self.is_filmed:
            is_minigrid = isinstance(self.unwrapped, MiniGridEnv)
            frame: Any = self.get_wrapper_attr("get_frame")() if is_minigrid else self.render()
            world = packed(frame, list(map(map_panel, self.mappers())))
            shown = view.copy() if is_minigrid else None
            self.moments.append(Moment(world, self.mission, shown, None, 0.0, -1))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.layout = seed if self.layout is None else self.layout
        view, info = super().reset(seed=self.layout, options=options)
        self.mission = str(vars(self.unwrapped).get("mission", ""))
        self.film(view)
        return view, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.is_filmed:
            self.moments[-1] = self.moments[-1]._replace(action=int(action))
        view, reward, terminated, truncated, info = super().step(action)
        self.film(view)
        if terminated or truncated:
            self.total = float(info["episode"]["r"])
            self.length = int(info["episode"]["l"])
            self.success = bool(info.get("is_success", terminated and float(reward) > 0))
            self.ending = "won" if self.success else "lost" if terminated else "out of time"
        return view, reward, terminated, truncated, info


class WalkedOutcome(Outcome):
    """Of the hierarchical agent, one of whose choices takes many steps."""

    def __init__(self, script: Any, env: Any, layout: int | None, is_filmed: bool) -> None:
        super().__init__(env, layout, is_filmed)
        self.script = script
        self.navigator = env
        if is_filmed:
            env.env = choices.EachStep(env.env, self.shoot)

    def picture(self, node: int | None) -> bytes:
        panel = choices.graph_panel(self.script, self.navigator, self.graph, node)
        return packed(self.get_wrapper_attr("get_frame")(), [panel])

    def film(self, view: np.ndarray) -> None:
        """The last moment stands for the choice to come, and its steps go before it."""
        if self.is_filmed:
            self.graph = view
            self.moments[-1:] = [Moment(self.picture(None), self.mission, None, None, 0.0, -1)]

    def shoot(self) -> None:
        choice = self.moments[-1]
        world = self.picture(choice.action // self.navigator.actions)
        step = choices.with_likeliest(self.script, choice._replace(world=world), self.graph)
        self.moments.insert(-1, step)


def play(
    script: Any,
    agent: Any,
    condition: tuple[str, str],
    layouts: Sequence[int | None],
    filmed: Collection[int] = (),
) -> list[Outcome]:
    """An episode for each seed in `layouts`. None stands for the run's own evaluation seed."""
    flags = replace(agent.args, eval_episodes=len(layouts))
    if hasattr(script, "make_eval_envs"):
        envs = script.make_eval_envs(flags, *condition)
    else:
        envs = [script.make_eval_env(flags, *condition) for _ in layouts]
    kind: Any = partial(WalkedOutcome, script) if hasattr(script, "Navigator") else Outcome
    outcomes = [kind(env, layouts[i], i in filmed) for i, env in enumerate(envs)]

    def note(_agent: Any, _views: Any, outputs: Any) -> None:
        live = [x for x in outcomes if not hasattr(x, "total")]
        rows = live if len(outputs[0]) == len(live) else outcomes  # older scripts pass them all
        for outcome, logits, value in zip(rows, *outputs[:2], strict=True):
            if outcome.is_filmed and outcome in live:
                policy = logits.softmax(0).cpu().numpy()
                outcome.moments[-1] = outcome.moments[-1]._replace(
                    policy=policy, value=float(value)
                )

    with agent.register_forward_hook(note, prepend=True):  # before --greedy changes the logits
        script.play(agent, outcomes, flags.seed)
    return outcomes
