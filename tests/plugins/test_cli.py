"""The `halden` command."""

import json
import sys

import pytest

import halden as hal
from halden.cli import COMMANDS, main


@pytest.fixture
def halden(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            code = main(arguments)
        except SystemExit as error:
            code = error.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def check(run_command, tmp_path):
    def run(*arguments, **options):
        command = [sys.executable, "-m", "halden", "check", *arguments]
        return run_command(*command, cwd=tmp_path, **options)

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_listed_and_has_help(halden, command):
    assert command in halden()[1]
    code, output, _ = halden(command, "--help")
    assert code == 0
    assert output.startswith(f"usage: halden {command}")


def test_an_unknown_command_is_refused_with_the_choices(halden):
    code, _, errors = halden("inform")
    assert code == 2
    assert "new-backend" in errors


def test_info_shows_devices_limits_and_reasons(halden, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    code, output, _ = halden("info")
    words = " ".join(output.split())
    assert code == 0
    assert "available mock:0, mock:1" in words
    assert "memory 256 MiB max allocation 64 MiB" in words
    for driver in hal.drivers():
        assert " ".join((driver.reason or f"{driver.name}:0").split()) in words


def test_info_as_json_agrees_with_the_api(halden):
    listing = json.loads(halden("info", "--json")[1])
    drivers = {driver["name"]: driver for driver in listing["drivers"]}
    assert {name: driver["available"] for name, driver in drivers.items()} == {
        driver.name: driver.available for driver in hal.drivers()
    }
    assert listing["default_device"] == hal.device().uri
    device = drivers["mock"]["devices"][1]
    assert (device["uri"], device["limits"]["memory"]) == ("mock:1", 256 << 20)
    assert "groups" in device["features"]


def test_info_explains_an_unusable_default_device(run_command):
    env = {"HALDEN_DEVICE": "mock:zero"}
    output = run_command(sys.executable, "-m", "halden", "info", env=env).stdout
    assert "default device: none" in output
    assert "mock:zero" in output


@pytest.mark.parametrize(
    "name",
    ["", "Upper", "9lives", "a-b", "a_", "a__b", "../up", "a b", "é", "a\n", "x" * 25, 'a"#'],
)
def test_new_backend_refuses_a_bad_name(halden, tmp_path, name):
    code, _, errors = halden("new-backend", name)
    assert code == 2
    assert "is not a driver name" in errors
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["core", "cpu", "mock"])
def test_new_backend_refuses_a_name_in_use(halden, name):
    code, _, errors = halden("new-backend", name)
    assert code == 2
    assert "is taken by halden-" in errors


def test_new_backend_never_overwrites(halden, tmp_path):
    assert halden("new-backend", "chip")[0] == 0
    source = tmp_path / "halden-chip/src/halden_chip/__init__.py"
    assert 'NAME = "chip"' in source.read_text()
    source.write_text("my work")
    code, _, errors = halden("new-backend", "chip")
    assert code == 2
    assert "already exists" in errors
    assert source.read_text() == "my work"


def test_new_backend_reports_a_folder_that_cannot_be_made(halden, tmp_path):
    (tmp_path / "file").touch()
    code, _, errors = halden("new-backend", "chip", "--directory", "file/inside")
    assert code == 1
    assert "Not a directory" in errors


def test_check_refuses_an_unknown_device(check):
    result = check("nonesuch", check=False)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "nonesuch" in result.stderr
    assert "Traceback" not in result.stderr


def test_check_passes_options_to_pytest_and_ignores_the_folder_it_runs_in(check, tmp_path):
    (tmp_path / "conftest.py").write_text("raise RuntimeError")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    selection = "test_an_empty_command_buffer or test_source_that_does_not_compile"
    output = check("-k", selection, "-n", "2", "-v", env={"HALDEN_DEVICE": "mock:1"}).stdout
    assert "mock:1?command_buffer=graph" in output
    assert "mock:1?command_buffer=replay" in output
    assert "mock:1 lacks Feature.SOURCE" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["conftest.py", "pytest.ini"]
