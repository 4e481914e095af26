"""Parts of the kernel language that are written in the language, and inlined like helpers."""
