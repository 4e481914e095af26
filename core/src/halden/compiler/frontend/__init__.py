"""From a Python function to `ir.Kernel`.

The function's syntax tree is run over abstract values (`values`), emitting IR for whatever is not
known yet. `statements`, `loops`, `expressions` and `calls` follow the syntax, and recurse through
`translator`. `flow` and `forms` join paths. The other modules give the meanings: `operators`,
`comparisons`, `ufuncs` and `conversions` of numbers; `sequences`, `elements` and `assignment` of
arrays; `objects` and `classes` of Python's object model; and each `*_calls` of a library.
Arithmetic on whole arrays is in `elementwise`, `axis_reductions`, `products`, `shapes`, `gathering`
and `windows`, which write their loops through `iteration`.
"""

from halden.compiler.frontend.diagnostics import explain
from halden.compiler.frontend.entry import translate
from halden.compiler.frontend.source import capture

__all__ = ["capture", "explain", "translate"]
