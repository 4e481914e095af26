"""What the released wheels hold."""

import email
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def metadata_file(wheel, name):
    (data,) = [data for path, data in contents(wheel).items() if path.endswith(f"-info/{name}")]
    return data


def test_each_wheel_of_the_python_build_is_pure_and_licensed(wheels, projects):
    assert set(wheels) == set(projects)
    for wheel in wheels.values():
        assert wheel.name.endswith("-py3-none-any.whl")
        assert metadata_file(wheel, "licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()


def test_wheels_hold_all_of_the_source_and_say_that_it_is_typed(wheels):
    shipped = [name for wheel in wheels.values() for name in contents(wheel)]
    sources = [
        path.relative_to(source).as_posix()
        for source in (ROOT / "core/src", *ROOT.glob("plugins/*/src"))
        for path in source.rglob("*")
        if path.is_file() and not {"__pycache__", "_compiled"} & set(path.parts)
    ]
    expected = [*sources, "halden/_compiled/not_compiled.txt"]
    assert sorted(name for name in shipped if ".dist-info/" not in name) == sorted(expected)
    assert {f"{name.partition('/')[0]}/py.typed" for name in sources} <= set(shipped)


def test_siblings_are_pinned_to_one_version_that_public_indexes_refuse(wheels, projects):
    (version,) = {project["version"] for project in projects.values()}
    assert "+" in version
    for name, wheel in wheels.items():
        lines = email.message_from_bytes(metadata_file(wheel, "METADATA")).get_all("Requires-Dist")
        pins = {line.partition(";")[0].strip() for line in lines if line.startswith("halden")}
        assert pins <= {f"{sibling}=={version}" for sibling in projects}
        assert name == "halden-core" or f"halden-core=={version}" in pins


def test_the_all_extra_holds_every_other_but_the_older_cuda_and_the_libraries(projects):
    extras = dict(projects["halden"]["optional-dependencies"])
    del extras["cuda12"]
    extras = {name: lines for name, lines in extras.items() if not name.endswith("-libraries")}
    assert set(extras.pop("all")) == {line for extra in extras.values() for line in extra}
