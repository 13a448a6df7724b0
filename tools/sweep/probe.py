"""Ask scripts for their fingerprints, each in a process of its own: python probe.py FOLDER

FOLDER/questions lists, for each, where it is to seem to lie, its snapshot, and its flags.
"""

import importlib
import json
import multiprocessing
import sys
import types
from pathlib import Path
from typing import Any


def answer(question: list[str], path: Path) -> None:
    original, snapshot, *flags = question
    sys.argv = [original, *flags]
    sys.path[0] = str(Path(original).resolve().parent)
    script: Any = types.ModuleType("probed")
    script.__file__ = original
    sys.modules.update(dict.fromkeys(["probed", "__main__", "__mp_main__"], script))
    exec(compile(Path(snapshot).read_bytes(), snapshot, "exec"), vars(script))
    args = script.parse_args()
    script.Agent(args)  # it may import a module
    path.write_text(json.dumps(script.fingerprint(args), sort_keys=True), encoding="utf-8")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    importlib.import_module("torch.utils.tensorboard")  # once, for all
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for number, question in enumerate(json.loads((folder / "questions").read_bytes())):
        process = context.Process(target=answer, args=(question, folder / f"{number}.json"))
        process.start()
        process.join()
