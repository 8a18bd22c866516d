import json
from typing import Annotated

from typer import Exit, Option

from modeld.cli import options
from modeld.util.errors import InputError, ModeldError


def status(
    as_json: options.Json = False,
    timeout: Annotated[float, Option(metavar="SECONDS", help="How long to wait for the daemon to speak.")] = 3.0,
    bus: options.BusAddress = None,
    transport: options.Transport = None,
    config: options.Config = None,
) -> None:
    """Print what the daemon is doing. The exit code is 0 only if it is healthy."""
    from modeld.bus.sockets import Sockets
    from modeld.monitor import summary
    from modeld.monitor.watch import Watch, no_daemon

    if not 0 < timeout <= 86400:
        raise InputError(f"--timeout cannot be {timeout:g}; give it seconds, from above 0 to 86400")
    with Sockets(options.settings_from(config, bus=bus, transport=transport).endpoints, listen_only=True) as sockets:
        watch = Watch(sockets, timings=False)
        if (found := watch.await_status(timeout)) is None:
            if as_json:
                print(json.dumps({"state": "absent", "healthy": False, "summary": no_daemon(sockets)}, indent=2))
            raise ModeldError(no_daemon(sockets))
    if as_json:
        print(json.dumps(found, default=vars, indent=2))
    else:
        swaps = [("swap", summary.swap_line(swap)) for swap in found.swaps]
        print(summary.headline(found))
        for label, text in (*summary.facts(found, watch.sent_ns), *summary.counts(found), *swaps):
            print(f"{label:<11}{text}")
    raise Exit(0 if found.healthy else 1)
