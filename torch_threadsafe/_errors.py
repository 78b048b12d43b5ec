"""The errors and the warning that users can meet."""


class PatchError(RuntimeError):
    """A patch could not be applied. The message names it, and `install()` has undone its own work."""


class UnsupportedError(PatchError):
    """Under `install(strict=True)`: a patch does not recognise the code that it should mend."""


class ThreadSafetyWarning(RuntimeWarning):
    """Protection is missing: a patch is unsupported, or the program has met a known limit."""
