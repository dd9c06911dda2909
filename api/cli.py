"""The `anabranch` command."""


def main() -> None:
    raise NotImplementedError
