"""Runs the rules over a jaxpr and its bodies. This traces nothing."""

import weakref

from . import compat
from .graph import Graph, Splits
from .matching import attempt
from .node import FLOATS, Node
from .rules import RULES
from .rules.dropout import passes_shared_key
from .rules.linear_loss import calls_with_logits
from .site import Options, Search

# By jaxpr, so JAX's own caches decide what is kept. A plan must not refer to its own jaxpr.
_plans: weakref.WeakKeyDictionary[compat.Jaxpr, dict[Options, "Plan"]] = weakref.WeakKeyDictionary()


class Plan:
    """The sites of one jaxpr."""

    def __init__(self, jaxpr: compat.Jaxpr, options: Options) -> None:
        self.options = options
        splits: Splits = {}
        while True:  # A head inside a `jit` must be in the same graph as its loss.
            self.graph = Graph(jaxpr, splits)
            live = [node for node in self.graph.nodes if node.users and node.eqn]
            search = _search(live, Search(options, self.graph.outputs))
            if not (calls := calls_with_logits(search)):
                break
            splits |= {call.eqn: compat.split_jit(call.eqn) for call in calls}
        self.sites = search.sites
        self.is_differentiated = any(node.op == "differentiated" for node in live)
        self.calls: dict[Node, Options] = {}  # Those with a site in a body, and its options.
        for node in live:
            for body in compat.bodies_of(node.op, node.eqn):
                shares_keys = options.dropout and passes_shared_key(node, options)
                inner = plan_of(body, options._replace(shares_keys=shares_keys))
                self.is_differentiated |= inner.is_differentiated
                if inner.has_sites:
                    self.calls[node] = inner.options
        self.has_sites: bool = bool(self.sites or self.calls)
        self.rewritten: compat.Jaxpr = None  # A body's, once it has been replayed.


def plan_of(body: compat.Jaxpr, options: Options) -> Plan:
    plans = _plans.setdefault(body, {})
    if options not in plans:
        plans[options] = Plan(body, options)
    return plans[options]


def _search(nodes: list[Node], search: Search) -> Search:
    anchors = [n for n in nodes if n.dtype in FLOATS and n.const is None and not n.source]
    anchors += [node for node in nodes if node.aval is None]  # With several results.
    anchors.sort(key=lambda node: node.index)
    for rule, ops in RULES:
        for node in anchors:
            if (
                node.op in ops
                and node not in search.taken
                and (site := attempt(rule, search, node))
            ):
                search.add(site)
    return search
