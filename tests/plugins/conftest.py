import textwrap

import pytest


@pytest.fixture(scope="session")
def write_plugin():
    """Makes `folder` hold an installed distribution `halden-NAME`, for PYTHONPATH to find."""

    def write(folder, name, source, entry_point=None):
        if source is not None:
            (folder / f"halden_{name}.py").write_text(textwrap.dedent(source))
        dist_info = folder / f"halden_{name}-1.2.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: halden-{name}\nVersion: 1.2\n"
        )
        (dist_info / "entry_points.txt").write_text(
            f"[halden.drivers]\n{entry_point or name} = halden_{name}\n"
        )

    return write
