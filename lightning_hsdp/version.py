"""The version. pyproject.toml and `lightning-hsdp --version` read this file without importing the package."""

__version__ = "0.1.0"
