"""Compiling once for each chain and kind of call."""

from gradtx.compiler.graph import Kind
from gradtx.compiler.program import Program
from gradtx.compiler.schedule import schedule
from gradtx.compiler.shard import shard
from gradtx.compiler.trace import trace
from gradtx.core.chain import Chain
from gradtx.core.plan import Plan

PROGRAMS_KEPT = 32  # The most programs that one plan caches.


def program_for(chain: Chain, plan: Plan, kind: Kind) -> Program:
    if (known := plan.programs.get((chain.key, kind))) is None:
        program = schedule(shard(trace(chain, plan, kind), plan.layout), plan, kind)
        known = program, chain  # Keep the chain alive, as the key holds the ids of its functions.
        kept = list(plan.programs.items())[1 - PROGRAMS_KEPT :]
        plan.programs = {**dict(kept), (chain.key, kind): known}
    return known[0]
