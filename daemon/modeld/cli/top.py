import time
from contextlib import suppress

from modeld.cli import options
from modeld.util.errors import InputError, printable

_REDRAW_S = 0.5


def top(bus: options.BusAddress = None, transport: options.Transport = None, config: options.Config = None) -> None:
    """Watch the daemon: its rate, latency by stage, late and dropped frames by cause, and swaps. Ctrl-C ends it."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from modeld.bus.sockets import Sockets
    from modeld.monitor.screen import screen
    from modeld.monitor.watch import SILENT_AFTER_S, Watch, no_daemon
    from modeld.monitor.window import Window

    settings, console = options.settings_from(config, bus=bus, transport=transport), Console()
    if not console.is_terminal or console.is_dumb_terminal:
        raise InputError("top needs a terminal; in a script, use `modeld status --json`")
    with (
        Sockets(settings.endpoints, listen_only=True) as sockets,
        Live(Text("listening..."), console=console, screen=True, auto_refresh=False) as live,
        suppress(KeyboardInterrupt),
    ):
        watch, window, started_s = Watch(sockets), Window(), time.monotonic()
        while True:
            live.refresh()
            redraw_s = time.monotonic() + _REDRAW_S
            while (left_s := redraw_s - time.monotonic()) > 0:
                window.advance(watch.listen(left_s), time.monotonic())
            if (status := watch.status) is not None:
                live.update(screen(status, watch.sent_ns, window))
            elif redraw_s - started_s > SILENT_AFTER_S:
                live.update(Text(printable(no_daemon(sockets)), "bold red"))
