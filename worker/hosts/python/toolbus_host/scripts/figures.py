"""Turns a script's matplotlib figures into PNG images. It never imports matplotlib itself."""

from __future__ import annotations

import io
import os
import sys
from typing import Any

from ..import_hooks import after_import


class Figures:
    def __init__(self) -> None:
        self.shown: list[bytes] = []
        os.environ["MPLBACKEND"] = "agg"
        os.environ["MPLCONFIGDIR"] = os.path.join(os.environ["TMPDIR"], ".matplotlib")
        after_import("matplotlib", silence_font_manager)
        after_import("matplotlib.pyplot", self.replace_show)

    def replace_show(self, pyplot: Any) -> None:
        def show(*_arguments: object, **_named: object) -> None:
            """Closes the figures as a notebook does, so that the next plot starts a new one."""
            self.render_open_figures()

        pyplot.show = show
        # A figure that shows itself stays open, and so is rendered at the end.
        pyplot.Figure.show = lambda *_arguments, **_named: None

    def render_open_figures(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is None:
            return
        for number in pyplot.get_fignums():
            figure = pyplot.figure(number)
            image = io.BytesIO()
            figure.savefig(image, format="png", bbox_inches="tight")
            pyplot.close(figure)
            self.shown.append(image.getvalue())

    def take(self) -> list[bytes]:
        """Returns the figures that were shown or are still open."""
        self.render_open_figures()
        images = self.shown
        self.shown = []
        return images

    def discard(self) -> None:
        """Otherwise a session's corrected code would draw over what the failed code has left."""
        self.shown = []
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")


def silence_font_manager(_matplotlib: object) -> None:
    import logging

    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
