"""What the study consists of. Each entry is trained with both encoders and every seed."""

from typing import NamedTuple

ENVS = {
    "empty": "MiniGrid-Empty-8x8-v0",
    "door": "MiniGrid-GoToDoor-8x8-v0",
    "object": "MiniGrid-GoToObject-8x8-N2-v0",
}


class Entry(NamedTuple):
    label: str  # part of its run folders' names
    experiment: str  # domain or task
    flags: str = ""
    recipe: str = ""  # applied to the script first


def unswitched(env: str, features: str, mission: bool) -> Entry:
    label = f"{env}-{features}"
    flags = f"--env-id {ENVS[env]} --switch-prob 0 --features {features}"
    if mission:
        label += "-mission"
        flags += " --observe-mission"
    return Entry(label, "domain", flags)


CONTINUAL = "--total-timesteps 420000 --observe-mission --features onehot"
SMOKE = "--total-timesteps 3000 --phase-steps 1000 --eval-episodes 2"

SUITES = {
    "paper": [
        Entry("empty", "domain", f"--env-id {ENVS['empty']}"),
        Entry("door", "domain", f"--env-id {ENVS['door']}"),
        Entry("object", "domain", f"--env-id {ENVS['object']}"),
        Entry("tasks", "task"),
    ],
    "invariance": [
        unswitched("empty", "ids", mission=False),
        unswitched("empty", "relational", mission=False),
        unswitched("door", "ids", mission=True),
        unswitched("door", "relational", mission=True),
        unswitched("object", "ids", mission=True),
        unswitched("object", "relational", mission=True),
        unswitched("empty", "relational", mission=True),
    ],
    "continual": [
        Entry("mission", "task", CONTINUAL),
        Entry("mission", "task", CONTINUAL, recipe="replay"),
    ],
    "smoke": [
        Entry("smoke", "domain", SMOKE),
        Entry("smoke", "task", SMOKE),
    ],
}
