"""The exceptions that compatfix raises on its own account."""


class CompatfixError(Exception):
    """Base class. The command line prints the message and exits 2."""


class UnknownFixError(CompatfixError, ValueError):
    """No fix has that id."""


class PatchError(CompatfixError, RuntimeError):
    """A patch could not be installed."""


class RefusalError(CompatfixError):
    """A fix stops the program on purpose, since going on would give a wrong result."""


class NotRestoredError(RefusalError, RuntimeError):
    """A checkpoint's tensors found no place in a model, whose trainable tensors are left without a value."""


class OldArgumentError(RefusalError, ValueError, TypeError):
    """An argument of an earlier release contradicts its successor, or cannot be honoured."""


class BrokenInvariantError(CompatfixError, RuntimeError):
    """Under `strict`, the watch found that the run breaks an invariant."""


class HalfPrecisionError(RefusalError, RuntimeError):
    """A model was loaded in float16 by default, cannot be trained so, and does not fit the device in float32."""


class NewerFormatError(RefusalError, ValueError):
    """A newer release saved a setting or a state that this one cannot honour."""


class IgnoredSettingError(RefusalError, ValueError):
    """This release would ignore a setting or an argument that changes the model's result."""


class NoVocabularyError(RefusalError, OSError, ValueError):
    """A tokenizer has no file to read, and would map every word to the unknown token."""
