"""Stands for the module of a driver that reaches into the core."""

from halden.runtime.base import process

LOCK = process.LOCK
