"""Film the hierarchical agent: its map, the graph on it, and the node that it walks to."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from minigrid.core.actions import Actions
from minigrid.core.constants import IDX_TO_COLOR, OBJECT_TO_IDX
from minigrid.core.grid import Grid
from PIL import Image, ImageDraw

from playback.film import SIDE, Moment, drawable

TILE = 24  # pixels
EDGE_COLOURS = ["#56B4E9", "#E69F00", "white"]  # same type, same colour, touching
LISTED = 7  # choices


class EachStep(gym.Wrapper):
    """Goes between the agent's Navigator and the world, so that a walk is filmed step by step."""

    def __init__(self, env: gym.Env, shoot: Callable[[], None]) -> None:
        super().__init__(env)
        self.shoot = shoot

    def step(self, action: Any) -> Any:
        self.shoot()
        return super().step(action)


def graph_panel(script: Any, navigator: Any, graph: np.ndarray, node: int | None) -> np.ndarray:
    """A ring is a node, and is green if the mission names it. The chosen one has a red frame."""
    known = navigator.known
    seen = np.argwhere(known.looks)
    side = np.ptp(seen, axis=0).max() + 3
    corner = (seen.min(0) + seen.max(0) + 1 - side) // 2
    looks = np.pad(known.looks, side)[corner[0] + side :, corner[1] + side :][:side, :side]

    grid, _ = Grid.decode(drawable(script.unpacked(looks)))
    heading = (known.pose.heading + 3) % 4  # as MiniGrid counts them
    drawn = grid.render(TILE, tuple(known.pose[:2] - corner), heading)
    drawn[np.kron(looks.T == 0, np.ones((TILE, TILE))) > 0] = (20, 20, 60)  # the unknown

    roles = graph[:, script.ROLE]
    centres = (graph[:, script.PLACE] + known.start[:2] - corner + 0.5) * TILE
    centres[0] = (known.pose[:2] - corner + 0.5) * TILE
    edges = script.edges_of(torch.as_tensor(graph)[None])[0].numpy()
    picture = Image.fromarray(drawn)
    pen = ImageDraw.Draw(picture)
    for kind, a, b in np.argwhere(np.triu(edges[:3])):
        pen.line([*centres[a], *centres[b]], EDGE_COLOURS[kind], 2)
    for i in np.flatnonzero((roles == script.THING) | (roles == script.FRONTIER)):
        ring = [*centres[i] - TILE / 2, *centres[i] + TILE / 2]
        pen.ellipse(ring, outline="lime" if edges[3, i].any() else "white", width=2)
    if node is not None:
        pen.rectangle([*centres[node] - TILE * 0.7, *centres[node] + TILE * 0.7], None, "red", 4)

    turns = heading - navigator.unwrapped.agent_dir  # only the film lines it up with the world
    return np.asarray(picture.rotate(90 * turns).resize((SIDE, SIDE)))


def name_of(script: Any, node: np.ndarray, action: int) -> str:
    kind, colour = node[script.IDS][:2].astype(int)
    verb = Actions(action).name if action < len(Actions) else f"action {action}"
    if node[script.ROLE] == script.FRONTIER:
        return "explore"
    if node[script.ROLE] != script.THING:
        return verb
    noun = next((name for name, i in OBJECT_TO_IDX.items() if i == kind), "thing")
    return f"{verb}: {IDX_TO_COLOR.get(colour, '')} {noun}"


def with_likeliest(script: Any, moment: Moment, graph: np.ndarray) -> Moment:
    """The moment, with the choice that was made and the likeliest others in place of all."""
    policy: Any = moment.policy
    others = [x for x in np.argsort(-policy)[:LISTED] if x != moment.action and policy[x] >= 0.005]
    listed = [moment.action, *others][:LISTED]
    actions = len(policy) // len(graph)
    names = [name_of(script, graph[x // actions], x % actions) for x in listed]
    return moment._replace(policy=policy[listed], action=0, names=names)
