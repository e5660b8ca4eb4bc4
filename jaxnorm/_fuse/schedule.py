"""Chooses among a plan's sites, and orders them with the code that is left."""

from collections import defaultdict
from collections.abc import Sequence

from .graph import InlinedCall
from .node import Node
from .plan import Plan
from .replacement import Replacement, replacement_for
from .site import Site

Step = Node | InlinedCall | Replacement


def inputs_of(step: Step) -> Sequence[Node]:
    return (*step.inputs, *step.after) if isinstance(step, Node) else step.inputs


class Schedule:
    """`steps` are in the program's order, except that a replacement follows all its operands."""

    def __init__(self, plan: Plan) -> None:
        self._options, self._sites = plan.options, dict(plan.sites)
        self._replacements: dict[Site, Replacement] = {}
        self.refused: dict[Node, list[tuple[Site, str]]] = defaultdict(list)  # By their inputs.
        self.steps: list[Step] = []
        self._calls: dict[Node, InlinedCall] = {}
        live = self._live(plan.graph.roots)
        self._find_intact(plan.graph.inlined, live)
        self._order(sorted(live, key=lambda node: node.index))

    def _step_for(self, node: Node) -> Step:
        while site := self._sites.get(node):
            if site not in self._replacements:
                replacement = replacement_for(site, self._options)
                if isinstance(replacement, str):
                    self._refuse(site, replacement)
                    continue
                self._replacements[site] = replacement
            return self._replacements[site]
        return self._calls.get(node, node)

    def _refuse(self, site: Site, reason: str) -> None:
        for node in (*site.results, *site.extras):
            if self._sites.get(node) is site:
                del self._sites[node]
        if simpler := site.simpler:
            self._sites |= dict.fromkeys((*simpler.results, *simpler.extras), simpler)
        else:
            self.refused[site.x.held].append((site, reason))

    def _live(self, roots: list[Node]) -> set[Node]:
        live, stack = set(), [*roots]
        while stack:
            if (node := stack.pop()) not in live:
                live.add(node)
                stack += inputs_of(self._step_for(node))
        return live

    def _find_intact(self, calls: list[InlinedCall], live: set[Node]) -> None:
        """JAX differentiates and lowers a `jit` once, however often it is called."""
        wanted = {node for found in self._replacements.values() for node in found.inputs}
        wanted |= self.refused.keys()
        for call in calls:
            used = [node for node in call.nodes if node.users]
            hidden = set(used).difference(call.outputs)
            is_intact = live.issuperset((*used, *call.inputs)) and wanted.isdisjoint(hidden)
            if is_intact and self._sites.keys().isdisjoint(used):
                live -= hidden
                self._calls |= {node: call for node in used if node not in hidden}

    def _order(self, nodes: list[Node]) -> None:
        done: set[Node] = set()
        waiting: set[Step] = set()  # The steps whose inputs are being ordered.
        stack: list[tuple[Node, Step | None]] = [(node, None) for node in reversed(nodes)]
        while stack:
            node, resumed = stack.pop()
            if resumed is not None:
                waiting.discard(resumed)
            if node in done:
                continue
            step = self._step_for(node)
            if isinstance(step, Replacement) and step in waiting:
                self._break_cycle(step.site, node)
                stack.append((node, None))
            elif missing := [source for source in inputs_of(step) if source not in done]:
                waiting.add(step)
                stack += [(node, step), *((source, None) for source in reversed(missing))]
            else:
                self.steps.append(step)
                done.update([step] if isinstance(step, Node) else step.outputs)

    def _break_cycle(self, site: Site, node: Node) -> None:
        """An operand of `site` needs `node`, which the site itself was to compute."""
        if node in site.extras:
            del self._sites[node]
        else:
            self._refuse(site, "its parameters depend on its own result")
