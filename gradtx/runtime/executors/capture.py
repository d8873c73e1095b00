"""Capturing a step in a CUDA graph, which replays its launches but none of the host's work."""

from collections.abc import Iterator

from torch import Tensor

from gradtx.compiler import program as p
from gradtx.core.chain import Chain
from gradtx.core.plan import NUMBERS, Plan
from gradtx.runtime.executors.execution import Execution
from gradtx.runtime.executors.replay import Replay
from gradtx.runtime.request import Request

# Kept for good: a graph uses its replay's frame, and nothing says when the graph is freed.
_captured: list[Replay] = []


def obstacles(chain: Chain, plan: Plan, program: p.Program) -> Iterator[str]:
    """Why a program cannot be captured, each reason with its cure."""
    if plan.every not in (None, 1):
        yield "the host keeps the window's position; use accumulate(None) and flush=True"
    for i, (name, *_) in chain.schedules.items():
        if i in program.inputs:
            yield f"the host calls the schedule of {name}; use one of gradtx's, or a tensor"
    for instruction in program.instructions:
        if isinstance(instruction, p.Callback):
            yield f"{instruction.hook.stage} runs Python; step outside the graph"
        elif isinstance(instruction, p.Collective):
            yield "the host sets up its exchanges; step outside the graph"


def captured_replay(request: Request, run: Execution) -> Replay:
    """A `Replay` to capture. An eager call has built it, and no eager call will use it again."""
    program, home = run.program, run.plan.layout.home
    reasons = list(obstacles(request.chain, run.plan, program))
    if any(isinstance(value, Tensor) and value.device != home for value in run.inputs.values()):
        reasons.append(f"the host reads a hyperparameter or weight; move that tensor to {home}")
    if reasons:
        raise cannot_capture(reasons[0])
    # A step on the state that a captured step made runs after that step, so they can share a frame.
    address = run.old[NUMBERS].data_ptr()
    earlier = (x for x in _captured if x.program is program and x.head[p.NEW_NUMBERS] == address)
    if not (replay := next(earlier, None)):
        if not (idle := next((idle for idle in program.replays.values() if idle), None)):
            raise RuntimeError(
                "a step's kernels cannot be built while a CUDA graph is captured; run one such "
                "step before each capture"
            )
        _captured.append(replay := idle.pop())
    replay.idle = []
    replay.frame.forget()
    return replay


def cannot_capture(reason: str) -> RuntimeError:
    return RuntimeError(f"this step cannot be captured in a CUDA graph: {reason}")
