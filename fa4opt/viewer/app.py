"""The Textual application: its keys, its panels, and nothing about traces."""

from collections.abc import Callable
from functools import lru_cache
from typing import ClassVar

from rich.console import Group
from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.screen import Screen
from textual.widgets import Static

from fa4opt.commands.viewing import Viewed
from fa4opt.render.heat_map import HeatMap, heat_map
from fa4opt.render.text import Lines
from fa4opt.viewer.details import draw_details, draw_info, draw_instructions
from fa4opt.viewer.navigator import Navigator
from fa4opt.viewer.rows import LABEL_WIDTH, Row, draw_rows
from fa4opt.viewer.scene import Scene

WIDE = 160  # columns from which the findings stand beside the span's details
DETAIL_ROWS = 4  # the fewest that the timeline leaves for them
MAP_ROWS = 12  # the fewest in which the heat map is worth drawing beside them

# What the screen calls the keys, what they do, and each key's action.
_KEYS: list[tuple[str, str, dict[str, str]]] = [
    ("←→", "pan", {"left": "go('pan', -0.2)", "right": "go('pan', 0.2)"}),
    ("+-", "zoom", {"plus,equals_sign": "go('zoom', 2)", "minus": "go('zoom', 0.5)"}),
    ("0", "fit", {"0": "go('fit')"}),
    ("↑↓", "row", {"up": "go('step_row', -1)", "down": "go('step_row', 1)"}),
    (",.", "span", {"comma": "go('step_span', -1)", "full_stop": "go('step_span', 1)"}),
    ("[]", "SM", {"[": "go('step_sm', -1)", "]": "go('step_sm', 1)"}),
    ("f", "finding", {"f": "go('jump_to_finding')"}),
    ("bB", "boundary", {"b": "go('jump_to_boundary', 1)", "B": "go('jump_to_boundary', -1)"}),
    ("s", "slowest SM", {"s": "go('jump_to_slowest')"}),
    ("enter", "SASS", {"enter": "instructions"}),
    ("g", "grid", {"g": "grid"}),
    ("i", "info", {"i": "info"}),
]
_KEYS_FOR_TWO = [
    ("tab", "A/B", {"tab": "go('switch')"}),
    ("l", "in step", {"l": "go('toggle_step')"}),
]
_QUIT = ("q", "quit", {"q,ctrl+c": "app.quit"})


def _key_help(keys: list[tuple[str, str]], width: int) -> Text:
    """Textual's own footer has one line, which would hide most keys at 80 columns."""
    lines = [Text()]
    for name, meaning in keys:
        item = Text.assemble((name, "bold yellow"), f" {meaning}  ")
        if lines[-1].cell_len + item.cell_len - 2 > width:
            lines.append(Text())
        lines[-1].append(item)
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines)


@lru_cache(maxsize=8)
def _heat_map(scene: Scene, width: int, height: int) -> HeatMap:
    return heat_map(scene.trace, width, height)


class Page(Screen[None]):
    """Text that covers the timeline, and scrolls."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,enter,g,i", "dismiss"),
        Binding("ctrl+c", "app.quit"),
    ]

    def __init__(self, draw: Callable[[int, int], Lines]) -> None:
        super().__init__()
        self._draw = draw

    def compose(self) -> ComposeResult:
        yield VerticalScroll(Static(id="page"))
        yield Static(_key_help([("↑↓", "scroll"), ("esc", "back")], 80), id="keys")

    def on_resize(self, event: events.Resize) -> None:
        width, height = event.size
        self.query_one("#page", Static).update(Group(*self._draw(width - 2, height - 1)))


class Timeline(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(key, action)
        for _, _, actions in (*_KEYS, *_KEYS_FOR_TWO, _QUIT)
        for key, action in actions.items()
    ]

    def __init__(self, navigator: Navigator) -> None:
        super().__init__()
        self.navigator = navigator
        self._rows: list[Row] = []
        self._beside: object = None  # what the side panel was last drawn for
        self._most_rows = 0  # the panel keeps its height on an SM with fewer, as a new map is slow

    def compose(self) -> ComposeResult:
        yield Static(id="timeline")
        with Horizontal(id="panels"):
            yield Static(id="details")
            yield Static(id="beside")
        yield Static(id="keys")

    def on_resize(self) -> None:
        self._most_rows = 0
        self._redraw()

    def action_go(self, move: str, *arguments: float) -> None:
        """Call that method of the navigator."""
        self.navigator.message, self.navigator.finding = "", None
        getattr(self.navigator, move)(*arguments)
        self._redraw()

    def action_instructions(self) -> None:
        self.app.push_screen(Page(lambda width, _: draw_instructions(self.navigator.active, width)))

    def action_grid(self) -> None:
        self.app.push_screen(Page(self._grid))

    def action_info(self) -> None:
        self.app.push_screen(Page(lambda *_: draw_info(self.navigator.active)))

    def on_click(self, event: events.Click) -> None:
        if event.screen_y < len(self._rows):
            _, side, track = self._rows[event.screen_y]
            across = (event.screen_x - LABEL_WIDTH + 0.5) / max(1, self.size.width - LABEL_WIDTH)
            row = min(side.row, len(side.tracks) - 1) if track is None else track
            self.navigator.message, self.navigator.finding = "", None
            self.navigator.point(side, row, across if across > 0 else self.navigator.anchor)
            self._redraw()

    def on_mouse_scroll_up(self) -> None:
        self.action_go("zoom", 1.25)

    def on_mouse_scroll_down(self) -> None:
        self.action_go("zoom", 0.8)

    def _grid(self, width: int, height: int) -> Lines:
        side = self.navigator.active
        return [*_heat_map(side.scene, width, height).marking(side.sm)]

    def _redraw(self) -> None:
        navigator, (width, height) = self.navigator, self.app.size
        navigator.width = width
        keys = [*_KEYS, *(_KEYS_FOR_TWO if len(navigator.sides) > 1 else []), _QUIT]
        help_ = _key_help([(name, meaning) for name, meaning, _ in keys], width)
        room = height - len(help_.split()) - 1  # a rule lies under the timeline
        self._rows = draw_rows(navigator, width, room - DETAIL_ROWS)
        timeline = Text("\n", no_wrap=True, overflow="crop").join(row.text for row in self._rows)
        self.query_one("#timeline", Static).update(Group(timeline))
        self.query_one("#keys", Static).update(Group(help_))

        beside = self.query_one("#beside", Static)
        beside.display = width >= WIDE
        half = width // 2 if beside.display else width
        self.query_one("#details", Static).update(Group(*draw_details(navigator, half)))
        self._most_rows = max(self._most_rows, len(self._rows))
        subject = (navigator.active, navigator.active.sm, width, room - self._most_rows)
        if beside.display and subject != self._beside:
            self._beside = subject
            beside.update(Group(*self._side_panel(width - half - 2, room - self._most_rows)))

    def _side_panel(self, width: int, height: int) -> Lines:
        findings, console = draw_info(self.navigator.active), self.app.console
        options = console.options.update_width(width)
        left = height - len(console.render_lines(Group(*findings), options, pad=False)) - 1
        return findings if left < MAP_ROWS else [*findings, "", *self._grid(width, left)]


class Viewer(App[None]):
    TITLE = "fa4opt view"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    CSS = """
    Screen { overflow: hidden; }
    #timeline { height: auto; }
    #panels { height: 1fr; border-top: solid $foreground 30%; }
    #details { width: 1fr; height: 100%; }
    #beside { width: 1fr; height: 100%; padding-left: 2; }
    #keys { height: auto; background: $panel; }
    """

    def __init__(self, viewed: Viewed) -> None:
        super().__init__()
        scenes = list(map(Scene, viewed.traces, viewed.summaries))
        for scene in scenes:
            scene.prepare()
        self.navigator = Navigator(scenes, self.console.width)
        warnings = [warning for each in viewed.summaries for warning in each.warnings]
        if warnings:
            more = f" Press i for {len(warnings) - 1} more." if len(warnings) > 1 else ""
            self.navigator.message = f"! {warnings[0]}{more}"

    def get_default_screen(self) -> Screen[None]:
        return Timeline(self.navigator)
