"""From what the user names to drives: runs of consecutive segments, or plain videos."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from pathlib import Path

from modeld.core.errors import InputError
from modeld.models.files import user_path
from modeld.replay.notes import Notes

RLOGS = ("rlog.zst", "rlog.bz2", "rlog", "raw_log.bz2", "raw_log")
QLOGS = ("qlog.zst", "qlog.bz2", "qlog")
SMALL_VIDEO = "qcamera.ts"
NARROW_VIDEOS = ("fcamera.hevc", "narrow_road.hevc", "video.hevc", SMALL_VIDEO)
WIDE_VIDEOS = ("ecamera.hevc", "wide_road.hevc")
OVERLAY = "overlay.mp4"
DRIVER_VIDEOS = ("dcamera.hevc", "cabin.hevc")

SEGMENT_FILES = (*RLOGS, *QLOGS, *NARROW_VIDEOS, *WIDE_VIDEOS, *DRIVER_VIDEOS)
_VIDEO_SUFFIXES = (
    ".3gp",
    ".avi",
    ".h264",
    ".h265",
    ".hevc",
    ".m2ts",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpg",
    ".mts",
    ".ts",
    ".webm",
    ".wmv",
)
_MAX_DEPTH = 4
_NUMBERED = re.compile(r"(?P<route>.+)--(?P<number>\d{1,6})")
_DONGLE = re.compile(r"^[0-9a-f]{16}[|_/]")
_RANGE = re.compile(
    r"(?P<route>.+?)(?:--(?P<one>\d{1,6})|/(?P<cut>-?\d{1,6}|-?\d{0,6}:-?\d{0,6}(?::[1-9]\d?)?))?(?:/(?P<logs>[rqa]))?/?"
)


@dataclass(frozen=True)
class Segment:
    route: str
    number: int | None
    folder: Path
    files: dict[str, Path] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.route.lstrip(".") or "segment" if self.number is None else f"{self.route}--{self.number}"

    def find(self, names: Iterable[str]) -> list[Path]:
        """In the order of `names`."""
        return [self.files[name] for name in names if name in self.files]

    def without(self, names: Iterable[str]) -> "Segment":
        return replace(self, files={name: path for name, path in self.files.items() if name not in names})


@dataclass(frozen=True)
class Route:
    """Consecutive segments, each with video."""

    segments: tuple[Segment, ...]

    @property
    def names(self) -> list[str]:
        return [segment.name for segment in self.segments]


@dataclass(frozen=True)
class Clip:
    """A video that openpilot did not record: a file, a webcam or a URL."""

    source: Path | str

    @property
    def names(self) -> list[str]:
        return [self.source.stem.lstrip(".") or "video" if isinstance(self.source, Path) else "stream"]


Drive = Route | Clip


def find_drives(sources: Sequence[str], notes: Notes) -> list[Drive]:
    found = [item for source in sources for item in _find(source)]
    routes: dict[tuple[Path, str], dict[int | None, Segment]] = defaultdict(dict)
    for segment in (item for item in found if isinstance(item, Segment)):
        nested = segment.folder.name.isdecimal() or segment.folder.name == segment.name
        routes[segment.folder.parent if nested else segment.folder, segment.route][segment.number] = segment

    drives: list[Drive] = [run for route in routes.values() for run in _runs(route.values(), notes)]
    drives += dict.fromkeys(item for item in found if isinstance(item, Clip))
    if not drives:
        raise InputError(
            f"there is no video in {', '.join(sources)}; a segment needs fcamera.hevc, ecamera.hevc or qcamera.ts"
        )
    return drives


def _runs(segments: Iterable[Segment], notes: Notes) -> Iterator[Route]:
    ordered = sorted(segments, key=lambda segment: segment.number or 0)
    filmed = [segment for segment in ordered if segment.find((*NARROW_VIDEOS, *WIDE_VIDEOS))]
    for segment in ordered:
        if filmed and segment not in filmed:
            notes.warn(f"{segment.name} has no road video, so it is left out")
    for before, after in pairwise(ordered):
        if (after.number or 0) - (before.number or 0) > 1:
            notes.warn(f"segments are missing between {before.name} and {after.name}; the history starts afresh there")
    for _, run in groupby(enumerate(filmed), key=lambda item: (item[1].number or 0) - item[0]):
        yield Route(tuple(segment for _, segment in run))


def _find(source: str) -> Sequence[Segment | Clip]:
    if re.match(r"\w+://", source):
        return [Clip(source)]
    path = Path(os.path.abspath(user_path(source)))  # noqa: PTH100 (links keep their own names)
    if os.path.isdir(path):  # noqa: PTH112 (False, not an error, for a name that is too long)
        if not (found := _group(_walk(path))):
            raise InputError(f"{source} holds no segment and no video; name a segment, a route or a video file")
        return found
    return [_named_file(path)] if os.path.exists(path) else _named_range(source)  # noqa: PTH110


def _walk(folder: Path, depth: int = _MAX_DEPTH) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and depth and os.access(path, os.R_OK | os.X_OK):
            yield from _walk(path, depth - 1)
        elif path.is_file():
            yield path


def _identify(path: Path) -> tuple[str, int | None, str] | None:
    """The route, segment number and kind of a segment's file."""
    prefix, _, kind = path.name.rpartition("--")
    if kind not in SEGMENT_FILES:
        return None
    if numbered := _NUMBERED.fullmatch(prefix or path.parent.name):
        return numbered["route"], int(numbered["number"]), kind
    if not prefix and re.fullmatch(r"\d{1,6}", path.parent.name, re.ASCII):
        return path.parent.parent.name, int(path.parent.name), kind
    return prefix or path.parent.name, None, kind


def _group(paths: Iterable[Path]) -> list[Segment | Clip]:
    segments: dict[tuple[str, int | None, Path], Segment] = {}
    others = []
    for path in paths:
        if identity := _identify(path):
            route, number, kind = identity
            segments.setdefault((route, number, path.parent), Segment(route, number, path.parent)).files[kind] = path
        elif path.suffix.lower() in _VIDEO_SUFFIXES:
            others.append(path)
    ours = {segment.folder / OVERLAY for segment in segments.values()}
    return [*segments.values(), *(Clip(path) for path in others if path not in ours)]


def _named_file(path: Path) -> Segment | Clip:
    """A segment's file stands for its segment, and is preferred to the others of its kind."""
    if not (identity := _identify(path)):
        return Clip(path)
    if identity[2] in DRIVER_VIDEOS:
        raise InputError(f"{path} shows the driver, not the road; name its segment's folder")
    siblings = (other for other in path.parent.iterdir() if (_identify(other) or ())[:2] == identity[:2])
    (segment,) = _group(siblings)
    assert isinstance(segment, Segment)
    kinds = next((kinds for kinds in ((*RLOGS, *QLOGS), NARROW_VIDEOS) if identity[2] in kinds), ())
    return segment.without(set(kinds) - {identity[2]})


def _named_range(source: str) -> list[Segment]:
    """`ROUTE`, `ROUTE--N`, `ROUTE/N` or `ROUTE/A:B`, each perhaps with `/r`, `/q` or `/a`."""
    if not (match := _RANGE.fullmatch(source)) or not (segments := _route_named(match["route"])):
        raise InputError(f"{source} does not exist, as a file, a folder or a route")
    numbers = range(max(segment.number or 0 for segment in segments) + 1)
    bounds = [int(bound) if bound else None for bound in (match["one"] or match["cut"] or ":").split(":")]
    chosen = numbers[slice(*bounds)] if len(bounds) > 1 else numbers[bounds[0] :][:1]
    unwanted = {"r": QLOGS, "q": RLOGS}.get(match["logs"], ())
    if not (found := [segment.without(unwanted) for segment in segments if (segment.number or 0) in chosen]):
        raise InputError(f"{source} selects none of the route's segments, which end at {numbers[-1]}")
    return found


def _route_named(name: str) -> list[Segment]:
    """Looks beside the name, then where openpilot keeps its drives. A device's folders lack the dongle id."""
    path = user_path(name)
    log_id = _DONGLE.sub("", path.name)
    beside = [path.parent, path.parent.parent] if _DONGLE.match(f"{path.parent.name}/") else [path.parent]
    home = Path.home() / f".comma{os.environ.get('OPENPILOT_PREFIX', '')}"
    roots = (
        [Path(os.environ["LOG_ROOT"])]
        if os.environ.get("LOG_ROOT")
        else [home / "media/0/realdata", Path("/data/media/0/realdata")]
    )
    for folder in [*beside, *(roots if beside[-1] == Path() else ())]:
        entries = sorted(entry for entry in folder.iterdir() if log_id in entry.name) if os.path.isdir(folder) else []  # noqa: PTH112
        found = _group(file for entry in entries for file in (_walk(entry, 1) if entry.is_dir() else [entry]))
        if segments := [item for item in found if isinstance(item, Segment) and _DONGLE.sub("", item.route) == log_id]:
            return segments
    return []
