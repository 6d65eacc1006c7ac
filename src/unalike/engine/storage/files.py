"""Imports that have yet to move to `core.files`."""

from unalike.core.files import damaged, flush, json_line, read_json, replace_file, write_json

__all__ = ["damaged", "flush", "json_line", "read_json", "replace_file", "write_json"]
