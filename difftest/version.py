"""The installed release of difftest."""


def version() -> str:
    from importlib import metadata  # It is slow to import, and most commands never ask.

    try:
        return metadata.version("attention-difftest")
    except metadata.PackageNotFoundError:
        return "not installed"
