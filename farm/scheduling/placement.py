"""Choose a node for each task, by the CPUs that neither this build nor another program is using."""

import bisect
import itertools
from collections import OrderedDict
from dataclasses import dataclass


@dataclass(eq=False)
class Node:
    id: str
    host: str
    slots: dict[str, int]
    """Their names, each with its place among them."""
    idle: list[str]
    """The slots that hold no task of this build."""
    taken: int = 0
    """How many of its CPUs other programs hold."""
    is_reserved: bool = False

    @property
    def busy(self) -> int:
        return len(self.slots) - len(self.idle)

    @property
    def room(self) -> int:
        """Below zero while tasks wait there for a CPU."""
        return len(self.idle) - self.taken


class Placement:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.taken = 0
        self._with_room: OrderedDict[Node, None] = OrderedDict()
        self._with_empty_line: OrderedDict[Node, None] = OrderedDict()

    def add(self, id_: str, host: str, cores: int) -> Node:
        used = {slot for node in self.nodes.values() if node.host == host for slot in node.slots}
        names = (f"{host}/{number}" for number in itertools.count())
        slots = list(itertools.islice((name for name in names if name not in used), cores))
        self.nodes[id_] = node = Node(id_, host, {slot: place for place, slot in enumerate(slots)}, slots)
        self._file(node)
        return node

    def remove(self, node: Node) -> None:
        self.set_taken(node, 0)
        self.reserve(node, True)
        del self.nodes[node.id]

    def with_room(self, preferred: Node | None = None) -> Node | None:
        """A node where a task would start at once. Unless one is preferred, such nodes take turns."""
        return preferred if preferred in self._with_room else next(iter(self._with_room), None)

    def is_open(self, node: Node) -> bool:
        """Whether one of the two ways to choose could give this node."""
        return node in self._with_room or node in self._with_empty_line

    def with_empty_line(self) -> Node | None:
        """A node that is full because of other programs, and where none of this build's tasks waits yet."""
        return next(iter(self._with_empty_line), None)

    def quietest(self) -> Node:
        """Of the nodes with room, the one that can soonest be had alone."""
        return min(self._with_room, key=lambda node: (node.taken, node.busy))

    def occupy(self, node: Node) -> str:
        slot = node.idle.pop(0)
        self._with_room.pop(node, None)
        self._file(node)
        return slot

    def vacate(self, node: Node, slot: str) -> None:
        bisect.insort(node.idle, slot, key=node.slots.__getitem__)
        self._file(node)

    def set_taken(self, node: Node, taken: int) -> None:
        self.taken += taken - node.taken
        node.taken = taken
        self._file(node)

    def reserve(self, node: Node, is_reserved: bool) -> None:
        """A reserved node is offered to no task."""
        node.is_reserved = is_reserved
        self._file(node)

    def _file(self, node: Node) -> None:
        is_open = bool(node.idle) and not node.is_reserved
        for offered, fits in ((self._with_room, node.room > 0), (self._with_empty_line, node.room == 0)):
            if is_open and fits:
                offered[node] = None
            else:
                offered.pop(node, None)
