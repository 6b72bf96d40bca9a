"""Ways to spare work in a pass. A new one is a file with a `Shortcut`, and a line in this list."""

from gramtorch.shortcuts.fresh import FreshAdapters
from gramtorch.shortcuts.fused import FusedLayers
from gramtorch.shortcuts.head import FusedHead
from gramtorch.shortcuts.interface import Shortcut
from gramtorch.shortcuts.last_mlp import LastMlp
from gramtorch.shortcuts.packing import Packing
from gramtorch.shortcuts.prefixes import SharedPrefixes
from gramtorch.shortcuts.trimming import Trimming

#: In the order of their installation. Each one sees what those before it have changed.
SHORTCUTS: list[type[Shortcut]] = [
    Trimming,
    FusedHead,
    FreshAdapters,
    FusedLayers,
    LastMlp,
    SharedPrefixes,
    Packing,
]
