"""`report.html`: one file that needs no network. It reads without scripts too, which only add the charts."""

import base64
import hashlib
import math
from pathlib import Path

import jinja2

from modeld.compare import wording
from modeld.compare.part import load_picture
from modeld.compare.series import Series
from modeld.compare.signals import SIGNALS
from modeld.compare.tally import STATISTICS, Fields, Tally

SIGNATURE = '<meta name="generator" content="modeld compare">'
_PAGE = Path(__file__).with_name("page")


def write_report(path: Path, summary: Fields, tally: Tally, series: Series) -> None:
    def picture(signal: int, rank: int) -> str:
        place, row, _ = tally.worst[signal].peaks[rank].detail
        return base64.b64encode(load_picture(place.file, row)).decode()

    script = (_PAGE / "report.js").read_text("utf-8")
    segments = [
        [each["drive"], each["segment"], each["first_frame_id"], each["last_frame_id"], each["compared"]]
        for each in summary["segments"]
    ]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"figure": wording.figure, "bars": _bars}
    page = templates.get_template("report.html").stream(
        summary=summary,
        signals=SIGNALS,
        statistics=STATISTICS,
        wording=wording,
        picture=picture,
        series=series,
        data={"segments": segments, "stride": series.stride},
        signature=SIGNATURE,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with path.open("w", encoding="utf-8") as file:
        file.writelines(page)


def _bars(counts: list[int]) -> list[float]:
    """Heights up to 1, on a scale on which a single frame still shows."""
    return [round(math.log1p(count) / math.log1p(max(counts)), 3) for count in counts]
