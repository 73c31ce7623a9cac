"""Files on disk. docs/formats.md describes each one."""
