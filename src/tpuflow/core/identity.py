"""Who is running this."""

import getpass
import os
import socket


def user() -> str:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = f"user {os.getuid()}"
    return f"{name}@{socket.gethostname()}"
