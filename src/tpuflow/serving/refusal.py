"""A request that is turned away. A plain `InputError` is answered with 400."""

from tpuflow.core.errors import InputError


class Refusal(InputError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
