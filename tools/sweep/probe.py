"""Ask scripts what they would record in config.json, and stop them before they write anything.

    python probe.py QUESTIONS.json FOLDER

A question is the code of `launch.RUNNER`, then its arguments. Each is put in a process of its
own, so that the files which one script reads are not counted for the next.
"""

import contextlib
import importlib
import json
import multiprocessing
import sys
import types
from dataclasses import asdict
from pathlib import Path
from typing import Any

LIBRARIES = ["torch._dynamo", "torch_geometric", "torch.utils.tensorboard", "minigrid", "tyro"]


class Reached(BaseException):
    """The script is about to open its run folder."""


def stop_at_the_run(frame: types.FrameType, event: str, _: object) -> None:
    if event == "call" and frame.f_code.co_qualname == "Run.__init__":
        flags = json.loads(json.dumps(asdict(frame.f_locals["args"])))
        raise Reached({"args": flags, "first_files": frame.f_globals.get("FIRST_FILES", {})})


def answer(question: list[str]) -> dict[str, Any]:
    runner, *sys.argv[1:] = question
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main = types.ModuleType("__main__")
    sys.setprofile(stop_at_the_run)
    try:
        exec(runner, vars(main))
    except Reached as reached:
        return reached.args[0]
    except (Exception, SystemExit) as error:
        return {"error": str(error).removeprefix("error: ")}
    finally:
        sys.setprofile(None)
    return {"error": "it ended without opening a run folder"}


def reply(question: list[str], path: Path) -> None:
    path.write_text(json.dumps(answer(question)), encoding="utf-8")


def main() -> None:
    questions, answers = map(Path, sys.argv[1:])
    can_fork = sys.platform == "linux"
    for name in LIBRARIES if can_fork else []:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)  # once, for all

    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    for number, question in enumerate(json.loads(questions.read_bytes())):
        process = context.Process(target=reply, args=(question, answers / f"{number}.json"))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
