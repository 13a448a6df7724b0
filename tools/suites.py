"""What the study consists of. Each entry is trained with both encoders and every seed."""

from typing import NamedTuple

ENVS = {
    "empty": "MiniGrid-Empty-8x8-v0",
    "door": "MiniGrid-GoToDoor-8x8-v0",
    "object": "MiniGrid-GoToObject-8x8-N2-v0",
}


class Entry(NamedTuple):
    label: str
    experiment: str
    flags: str = ""
    recipe: str = ""


def unswitched(env: str, features: str, mission: bool) -> Entry:
    flags = f"--env-id {ENVS[env]} --switch-prob 0 --features {features}" + " --observe-mission" * mission
    return Entry(f"{env}-{features}" + "-mission" * mission, "domain", flags)


CONTINUAL = "--total-timesteps 420000 --observe-mission --features onehot"
SMOKE = "--total-timesteps 3000 --phase-steps 1000 --eval-episodes 2"

SUITES = {
    "paper": [*(Entry(env, "domain", f"--env-id {env_id}") for env, env_id in ENVS.items()), Entry("tasks", "task")],
    "invariance": [
        *(unswitched(env, features, mission=env != "empty") for env in ENVS for features in ("ids", "relational")),
        unswitched("empty", "relational", mission=True),
    ],
    "continual": [Entry("mission", "task", CONTINUAL), Entry("mission", "task", CONTINUAL, recipe="replay")],
    "smoke": [Entry("smoke", "domain", SMOKE), Entry("smoke", "task", SMOKE)],
}
