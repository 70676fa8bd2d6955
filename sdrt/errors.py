"""Every error that sdrt raises on purpose. Each message names the cause and, where there is one, the remedy."""


class SdrtError(Exception):
    """The base of sdrt's errors."""


class GraphError(SdrtError, ValueError):
    """A traced function, or an argument of an op, is not valid."""


class ShapeError(GraphError):
    """An op was given shapes that it cannot take."""


class DTypeError(GraphError, TypeError):
    """An op was given types that it cannot take."""


class KernelError(SdrtError):
    """A kernel was registered wrongly, is missing, or reported a failure."""


class DeviceError(SdrtError):
    """A device is absent, or it or its driver failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A device has too little memory."""


class GgmlError(SdrtError):
    """ggml is not built, or one of its assertions failed."""


class ModelError(SdrtError):
    """A model is missing, damaged or of a kind that sdrt cannot run."""


class NotFiniteError(ModelError):
    """A part of a model gave NaN or infinity. Its `role` is diffusion, te or vae."""

    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role


class SettingError(SdrtError, ValueError):
    """A setting has a value that cannot be used."""


class CancelledError(SdrtError):
    """The work was ended by `sdrt.cancel_on`, or by closing its pipeline."""
