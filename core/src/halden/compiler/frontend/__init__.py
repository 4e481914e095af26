"""From a Python function to `ir.Kernel`.

The function's syntax tree is run over abstract values (`values`), emitting IR for whatever is not
known yet. `statements`, `loops`, `expressions` and `calls` follow the syntax, and recurse through
`translator`; `operators`, `ufuncs`, `conversions`, `sequences`, `library` and `device_calls` give
the meanings; `flow` and `forms` join paths.
"""

from halden.compiler.frontend.diagnostics import explain
from halden.compiler.frontend.entry import translate
from halden.compiler.frontend.source import capture

__all__ = ["capture", "explain", "translate"]
