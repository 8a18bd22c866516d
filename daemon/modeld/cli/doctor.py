import json
import logging
from dataclasses import asdict

from modeld.cli import options
from modeld.util.errors import ModeldError, printable


def doctor(
    model: options.Model = None,
    engine: options.Engine = None,
    device: options.Device = None,
    bus: options.BusAddress = None,
    transport: options.Transport = None,
    as_json: options.Json = False,
    config: options.Config = None,
) -> None:
    """Check the GPU, compiler, params, store, disk, ports, camera and calibration. Run it as the daemon's user."""
    from modeld.monitor.doctor import examine

    settings = options.settings_from(config, model=model, engine=engine, device=device, bus=bus, transport=transport)
    findings = []
    logging.getLogger("modeld").setLevel(logging.WARNING)  # the daemon's own narration would break up the report
    for finding in examine(settings):
        findings.append(finding)
        if not as_json:
            print(f"{finding.verdict:<9}{finding.check:<13}{printable(finding.detail)}", flush=True)
            if finding.remedy:
                print(f"{'':<22}-> {printable(finding.remedy)}", flush=True)
    if as_json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    if failed := [finding.check for finding in findings if finding.verdict == "failed"]:
        raise ModeldError(f"these checks failed: {', '.join(failed)}; the report gives the remedies")
