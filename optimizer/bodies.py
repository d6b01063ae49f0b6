"""Optimizing the bodies of If, Loop and Scan. They are not timed alone: static costs decide."""

from __future__ import annotations

import re

from optimizer.choosing.moves import Move
from optimizer.choosing.stages import Stages
from optimizer.clock import Clock
from optimizer.model import graphs
from optimizer.program.frame import FOREIGN, Frame
from optimizer.program.program import Program
from optimizer.rulebook import Rulebook
from optimizer.search.costs import Costs
from optimizer.translate.emitting import emit_graph
from optimizer.translate.lifting import lift

_ROOM_BYTES = 1 << 12


def optimize_bodies(
    frame: Frame, book: Rulebook, clock: Clock, keep: re.Pattern[str] | None
) -> list[Move]:
    """Rewrite the subgraphs of the frame's nodes in place. Returns the moves made."""
    moves: list[Move] = []
    # Before IR 4 a subgraph could not have initializers of its own.
    if frame.model.proto.ir_version < 4:
        return moves
    for name, definition in frame.defs.items():
        if definition.op is not FOREIGN or definition.attrs[1] or name in frame.kept:
            continue
        node = definition.attrs[0].node
        for graph in graphs.subgraphs(node) if graphs.is_standard(node.domain) else ():
            inner = lift(frame.model, graph, outer=frame, keep=keep)
            inner.forbidden, inner.portable = frame.forbidden, frame.portable
            moves += optimize_bodies(inner, book, clock, keep)
            stages = Stages(Program.of(inner), book, Costs({}), None, clock, _ROOM_BYTES)
            stages.run()
            moves += stages.moves
            graph.CopyFrom(emit_graph(stages.program, frame.model))
    return moves
