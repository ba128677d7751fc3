"""Decides which losses are split into terms. Watching the program's additions has overhead, so most are not."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trainprobe.core.data.sums import Graph, Reach, Sums, reach_of, term_rows
from trainprobe.core.lazy import Lazy
from trainprobe.core.schema.data import TermRow
from trainprobe.core.source import Source

_FIRST_PASSES, _LONGEST_PAUSE = 4, 256
_MOST_PASSES_WITHOUT_SUM = 64  # after that, the watch is paused even if the program has had a sum


class TermWatch:
    """Switches the watch on the program's additions on and off, and splits losses while it is on.

    The first passes are watched, then one in 16, 32 and so on up to 256, and all once one has had terms.
    """

    def __init__(
        self,
        graph: Graph,
        watch: Callable[[Sums], Callable[[], None]],
        sources: Callable[[], Sequence[Source]],
        number: Callable[[Any], Lazy[float | None]],
    ) -> None:
        self._graph, self._watch, self._sources, self._number = graph, watch, sources, number
        self._sums, self.is_watching = Sums(graph), True
        self._undo = watch(self._sums)
        self._watches_until, self.next_look = _FIRST_PASSES - 1, 0
        self._next_reach, self._term_count = 0, 0

    def close(self) -> None:
        """Stop watching the program's additions."""
        if self.is_watching:
            self.is_watching = False
            self._undo()

    def split(self, loss: Any, count: int) -> Callable[[int, float], list[TermRow]] | None:
        """Split a loss into terms, and return a function that makes their rows, or None if there is nothing to store.

        If the watch is paused, only resume it. `count` is the number of passes before this one.
        """
        if not self.is_watching:
            self._sums, self.is_watching, self._watches_until = Sums(self._graph), True, count + 1
            self._undo = self._watch(self._sums)
            return None
        terms = [] if loss is None else self._sums.terms(loss, self._number)
        if terms[1:]:
            self._watches_until = count + _MOST_PASSES_WITHOUT_SUM
        elif count >= self._watches_until:
            self.next_look = count + min(max(count, 12), _LONGEST_PAUSE)
            self.close()
        if not terms[1:] and (count or not terms):
            return None
        reaches = [Reach()] * len(terms)
        if count >= self._next_reach or len(terms) > self._term_count:
            self._next_reach, self._term_count = count + _LONGEST_PAUSE, max(len(terms), self._term_count)
            parameter_lists = [source.model.parameters() for source in self._sources()]
            names = {
                self._graph.key(weight): fqn.name
                for params in parameter_lists
                for weight, fqn in zip(params.parameters, params.fqns, strict=False)
            }
            reaches = [Reach(0, []) if term.node is None else reach_of(self._graph, term.node, names) for term in terms]
        return partial(term_rows, [term._replace(node=term.node is not None) for term in terms], reaches)
