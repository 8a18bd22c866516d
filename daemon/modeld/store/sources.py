"""Where models come from."""

from dataclasses import dataclass
from pathlib import Path

_BUILT_IN = Path(__file__).with_name("catalog.toml")


@dataclass(frozen=True)
class Sources:
    """config/default.toml describes each."""

    catalog: Path = _BUILT_IN
    bundle_catalog: str = "https://raw.githubusercontent.com/sunnypilot/sunnypilot-models/refs/heads/gh-pages/docs/driving_models_v26.json"
    repositories: tuple[str, ...] = (
        "https://raw.githubusercontent.com/commaai/openpilot/{ref}/{path}",
        "https://raw.githubusercontent.com/sunnypilot/sunnypilot/{ref}/{path}",
    )
    mirrors: tuple[str, ...] = (
        "https://huggingface.co/buckets/commaai/openpilot-lfs/resolve/sha256/{sha256}",
        "https://gitlab.com/commaai/openpilot-lfs.git/gitlab-lfs/objects/{sha256}",
        "https://github.com/commaai/openpilot/raw/{ref}/{path}",
    )
    lfs_servers: tuple[str, ...] = (
        "https://huggingface.co/commaai/openpilot-lfs.git/info/lfs",
        "https://gitlab.com/commaai/openpilot-lfs.git/info/lfs",
        "https://huggingface.co/sunnypilot/sunnypilot-lfs.git/info/lfs",
        "https://gitlab.com/sunnypilot/public/sunnypilot-new-lfs.git/info/lfs",
    )
    download_timeout: float = 15.0


def fill(template: str, **values: str | None) -> str | None:
    """The address, or None if it needs a value that is not known."""
    for name, value in values.items():
        if value is None and f"{{{name}}}" in template:
            return None
        template = template.replace(f"{{{name}}}", value or "")
    return template
