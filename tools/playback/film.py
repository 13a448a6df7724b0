"""Draw an episode: the world, what the agent is shown, and what it makes of that."""

import io
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from minigrid.core.actions import Actions
from minigrid.core.constants import COLOR_TO_IDX, IDX_TO_COLOR, OBJECT_TO_IDX
from minigrid.core.grid import Grid
from PIL import GifImagePlugin, Image, ImageChops, ImageDraw

SIDE = 256  # pixels, of each of the three panels
STRONGEST = 8  # edges that are drawn


class Moment(NamedTuple):
    world: bytes  # a PNG file, since a long episode's pictures would fill the memory
    mission: str
    view: Any  # None for a game that is not built on MiniGrid
    policy: np.ndarray | None  # None after the last step
    value: float
    action: int
    names: Sequence[str] = ()  # of the policy's entries, if they are not actions


class Graph(NamedTuple):
    cells: list[list[tuple[int, int]]]  # each node's (x, y) in the view, nearest first
    edges: list[tuple[float, int, int]]  # weight, sender and receiver, strongest first


def packed(world: np.ndarray, beside: list[np.ndarray]) -> bytes:
    file = io.BytesIO()
    width = SIDE * world.shape[1] // world.shape[0]
    panels = [np.asarray(Image.fromarray(world).resize((width, SIDE))), *beside]
    Image.fromarray(np.hstack(panels)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def map_panel(mapper: Any) -> np.ndarray:
    """What the recipe `map` remembers, with the agent in the middle. Walked cells are lighter."""
    reach = np.abs(np.argwhere(mapper.cells) - (mapper.x, mapper.y)).max()
    cells = np.pad(mapper.cells, reach)[mapper.x :, mapper.y :][: 2 * reach + 1, : 2 * reach + 1]
    ids = {int(bits): index for index, bits in reversed(list(np.ndenumerate(mapper.bits)))}
    view = np.array([[ids[int(bits) & ~mapper.walked] for bits in column] for column in cells])
    grid, _ = Grid.decode(drawable(view))
    drawn = grid.render(16, (reach, reach), (mapper.heading + 3) % 4, cells & mapper.walked > 0)
    drawn[np.kron(cells.T == 0, np.ones((16, 16))) > 0] = (20, 20, 60)  # the unknown is dark blue
    return np.asarray(Image.fromarray(drawn).resize((SIDE, SIDE)))


def has_graph(script: Any, agent: Any) -> bool:
    """Whether its encoder is that of the recipe objects, or of relations."""
    return hasattr(script, "memberships") and hasattr(agent.encoder, "graph_layer")


def graph_of(script: Any, agent: Any, view: np.ndarray) -> Graph:
    found = []
    memberships = script.memberships

    def noted(*arguments: Any) -> torch.Tensor:
        found.append(memberships(*arguments))
        return found[-1]

    layer = agent.encoder.graph_layer
    with (
        patch.object(script, "memberships", noted),
        layer.register_forward_pre_hook(lambda _, inputs: found.append(inputs[1])),
    ):
        agent(view[None])
    members = found[0][0].cpu().numpy()
    weights = found[1].reshape(len(members), -1).float().cpu().numpy()

    order = agent.encoder.order.cpu().numpy()
    cells = [[divmod(int(i), len(view)) for i in order[row > 0]] for row in members if row.any()]
    pairs = [(a, b) for a in range(len(cells)) for b in range(len(cells)) if a != b]
    edges = [(float(weights[b, a]), a, b) for a, b in pairs if weights[b, a] > 0]
    return Graph(cells, sorted(edges, reverse=True)[:STRONGEST])


def drawable(view: np.ndarray) -> np.ndarray:
    cells = view[..., :3].copy()  # MiniGrid draws only its own types and colours
    cells[cells[..., 0] > OBJECT_TO_IDX["lava"], 0] = OBJECT_TO_IDX["floor"]
    cells[~np.isin(cells[..., 1], list(IDX_TO_COLOR)), 1] = COLOR_TO_IDX["grey"]
    return cells


def view_panel(view: np.ndarray) -> Image.Image:
    grid, seen = Grid.decode(drawable(view))
    drawn = grid.render(32, (len(view) // 2, len(view) - 1), agent_dir=3, highlight_mask=seen)
    panel = Image.fromarray(drawn).resize((SIDE, SIDE))
    ImageDraw.Draw(panel).line([(0, 0), (0, SIDE)], "white", 4)  # or it would run into the world
    return panel


def draw_graph(panel: Image.Image, graph: Graph, side: int) -> None:
    """A node is a ring on its nearest cell. An edge is as thick as it is strong."""
    pen = ImageDraw.Draw(panel)
    centres = [tuple((np.array(cells[0]) + 0.5) * SIDE / side) for cells in graph.cells]
    for weight, sender, receiver in reversed(graph.edges):
        pen.line([centres[sender], centres[receiver]], "cyan", 1 + round(5 * weight))
    for x, y in centres:
        pen.ellipse([x - 5, y - 5, x + 5, y + 5], "black", "white", 2)


def policy_panel(moment: Moment, caption: str) -> Image.Image:
    panel = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(panel)
    pen.text((8, 8), caption, "black")
    if moment.policy is None:
        return panel

    pen.text((8, 24), f"value {moment.value:.2f}", "black")
    is_minigrids = moment.view is not None and len(moment.policy) <= len(Actions)
    names = [Actions(i).name if is_minigrids else str(i) for i in range(len(moment.policy))]
    left = 130 if moment.names else 60  # where the bars start
    height = min(28, (SIDE - 56) / len(moment.policy))
    for action, chance in enumerate(moment.policy):
        top = 52 + action * height
        right = left + (215 - left) * chance
        colour = "#D55E00" if action == moment.action else "#0072B2"  # the one that was taken
        pen.text((8, top + 2), (moment.names or names)[action], "black")
        pen.rectangle([left, top, right, top + 0.6 * height], colour)
        pen.text((right + 6, top + 2), f"{chance:.2f}", "black")
    return panel


def frames(moments: list[Moment], result: str, graphs: list[Graph]) -> Iterator[Image.Image]:
    for step, moment in enumerate(moments):
        shown = [] if moment.view is None else [view_panel(moment.view)]
        if graphs:
            draw_graph(shown[0], graphs[step], len(moment.view))
        policy = policy_panel(moment, f"step {step} of {len(moments) - 1}: {result}")
        world = Image.open(io.BytesIO(moment.world))
        panels = np.hstack([np.asarray(panel) for panel in (world, *shown, policy)])
        frame = Image.new("RGB", (panels.shape[1], SIDE + 32), "white")
        frame.paste(Image.fromarray(panels))
        mission = textwrap.fill(moment.mission and f"Mission: {moment.mission}", frame.width // 6)
        ImageDraw.Draw(frame).text((8, SIDE + 3), mission, "black")
        yield frame


def save(pictures: Iterable[Image.Image], path: Path) -> None:
    """Writes what changes, frame by frame. Pillow's own `save` would keep all of them in memory."""
    last = None
    with open(path, "xb") as file:
        for frame in pictures:
            if last is None:
                file.writelines(GifImagePlugin.getheader(frame.quantize(), info={"loop": 0})[0])
            box = last and ImageChops.difference(frame, last).getbbox() or (0, 0, *frame.size)
            part = frame.crop(box).quantize(method=Image.Quantize.FASTOCTREE)
            chunks = GifImagePlugin.getdata(part, box[:2], duration=250, include_color_table=True)
            file.writelines(chunks)
            last = frame
        file.write(b";")
