"""Draws the docs' screens from the shipped traces: python tools/screenshots.py"""

import asyncio
import io
import os
import re
from pathlib import Path

from rich.console import Console

from fa4opt.commands.viewing import view
from fa4opt.render.diff import draw_diff
from fa4opt.render.text import Lines
from fa4opt.render.trace import View, draw_trace
from fa4opt.trace.diff import diff
from fa4opt.trace.recorded import open_trace
from fa4opt.trace.summary import summarize
from fa4opt.viewer.app import Viewer

ROOT = Path(__file__).parent.parent
WIDTH = 80
VIEWER_SIZE = (120, 27)


def screen() -> Console:
    return Console(width=WIDTH, record=True, file=io.StringIO(), highlight=False)


def save(name: str, title: str, lines: Lines) -> None:
    console = screen()
    for line in lines:
        console.print(line)
    write(name, console.export_svg(title=title, unique_id=name))


async def viewer_picture(a: Path, b: Path) -> str:
    """Two traces in step, at a tile boundary, with the cursor on a span of the second."""
    viewer = Viewer(view(a, b))
    async with viewer.run_test(size=VIEWER_SIZE) as pilot:
        await pilot.press("tab", "b", *"....")
        return viewer.export_screenshot(title="fa4opt view", simplify=True)


def write(name: str, picture: str) -> None:
    without_web_fonts = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)
    spaced = without_web_fonts.replace("<svg ", '<svg xml:space="preserve" ', 1)
    (ROOT / "docs" / f"{name}.svg").write_text(spaced)


def main() -> None:
    plain, tuned = (open_trace(ROOT / f"traces/b8s8192-{n}.fa4trace") for n in ("plain", "tuned"))
    lines = draw_trace(View(screen()), tuned, summarize(tuned), [])
    save("trace", "fa4opt trace --shape b8s8192", lines)
    found = diff(summarize(plain), summarize(tuned))
    save("diff", "fa4opt diff", draw_diff(WIDTH, (plain, tuned), found, None))
    os.chdir(ROOT)  # the viewer shows the paths that it was given
    paths = (Path(f"traces/b8s8192-{name}.fa4trace") for name in ("plain", "tuned"))
    write("view", asyncio.run(viewer_picture(*paths)))


if __name__ == "__main__":
    main()
