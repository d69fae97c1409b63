"""The exceptions that coracle raises. Each is an `Error`, and most are a built-in kind too."""


class Error(RuntimeError):
    """What all of coracle's exceptions derive from."""


class InvalidArgumentError(Error, ValueError):
    """An op was given shapes, dtypes or values that it cannot take."""


class OutOfRangeError(Error, IndexError):
    """An index is out of range."""


class OutOfMemoryError(Error, MemoryError):
    """The work fits neither the budget nor the machine."""


class DeviceError(Error):
    """There is no such device, or it has failed."""


class FileError(Error, OSError):
    """A file or a download is missing or broken."""


class ModelError(Error):
    """A model's files ask for something that coracle lacks."""


class UnsupportedError(Error, NotImplementedError):
    """A PyTorch program uses something that coracle lacks. `missing` names each such thing."""

    def __init__(self, message: str, missing: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.missing = missing
