"""Errors in the user's input. Each message is one line that names the parameter, its value and the fix."""


class PetDinoError(Exception):
    """The job cannot be done with these inputs."""


class UsageError(PetDinoError):
    """The request itself is malformed or inconsistent."""
