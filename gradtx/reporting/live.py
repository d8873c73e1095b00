"""A picture in a notebook that is drawn again while a loop runs."""

import io
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

_PAUSE, _SHARE = 1.0, 0.1  # The least seconds between pictures, and the most of the loop's time.


class LivePicture:
    """Each cell that calls `refresh` gets one picture. Outside a notebook none is drawn."""

    def __init__(self, plot: Callable[[], Any]) -> None:
        self.plot, self.due, self.stale = plot, 0.0, False
        self.handle: Any = None

    def refresh(self) -> None:
        self.stale = True
        if monotonic() >= self.due and hasattr(_shell(), "kernel"):
            self._draw()

    def _draw(self) -> None:
        start, figure, png = monotonic(), self.plot(), io.BytesIO()
        figure.close()
        figure.savefig(png, format="png")
        display = sys.modules["IPython"].display
        picture = display.Image(png.getvalue())
        if self.handle is None:
            self.handle = display.display(picture, display_id=True)
            _shell().events.register("post_execute", self._finish)
        else:
            self.handle.update(picture)
        self.stale, now = False, monotonic()
        self.due = now + max(_PAUSE, (now - start) * (1 / _SHARE - 1))

    def _finish(self) -> None:
        """When the cell ends, or is interrupted, its picture comes to show the last record."""
        _shell().events.unregister("post_execute", self._finish)
        if self.stale:
            self._draw()
        self.handle, self.due = None, 0.0

    def __reduce__(self) -> Any:
        return LivePicture, (self.plot,)


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
