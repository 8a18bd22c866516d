"""Settings: flags over `MODELD_*` variables over a TOML file over the defaults."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from modeld.bus.params import default_root
from modeld.core.errors import InputError
from modeld.core.inputs import DEFAULT_LONGITUDINAL_DELAY_S
from modeld.core.optics import Optics
from modeld.engines.base import EngineName, EngineOptions
from modeld.models.files import user_path
from modeld.store.sources import Sources
from modeld_msgs import SERVICES, Bus

MAX_FILE_BYTES = 1 << 20
_PORT_NAMES = (*SERVICES, *(f"visionipc_camerad_{stream}" for stream in range(4)))


def _did_you_mean(name: str, known: Any) -> str:
    return f"did you mean {difflib.get_close_matches(name, list(known), 1, 0)[0]}?"


def _three_angles(value: Any) -> Any:
    angles = value.strip("[]() ").split(",") if isinstance(value, str) else value
    if isinstance(angles, list | tuple) and len(angles) != 3:
        raise ValueError("write roll, pitch and yaw in radians, such as 0,0.02,-0.01")
    return angles


def _table(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return {name.strip(): port for name, _, port in (item.partition("=") for item in value.split(","))}


def _known_services(ports: dict[str, int]) -> dict[str, int]:
    for name in ports.keys() - set(_PORT_NAMES):
        raise ValueError(f"there is no service {name}; {_did_you_mean(name, _PORT_NAMES)}")
    return ports


def _addresses(value: Any) -> Any:
    addresses = value.replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(addresses, list) and not all(str(item).startswith(("http://", "https://")) for item in addresses):
        raise ValueError("each address should start with http:// or https://")
    return addresses


_Addresses = Annotated[tuple[str, ...], BeforeValidator(_addresses)]
_Folder = Annotated[Path, AfterValidator(lambda path: user_path(path).absolute())]
_Angle = Annotated[float, Field(ge=-1.5, le=1.5)]
_Port = Annotated[int, Field(ge=1, le=65535)]


class Settings(BaseModel):
    """config/default.toml describes each."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    format: Literal[1] = 1
    model: str | None = None
    engine: Annotated[EngineName, BeforeValidator(lambda name: str(name).lower())] = "auto"
    device: str = "auto"
    zero_copy: bool = True
    home: _Folder = Field(default_factory=lambda: platformdirs.user_data_path("modeld"))
    params_root: _Folder = Field(default_factory=default_root)

    fork_manager: bool = False
    catalog: _Folder = Sources.catalog
    bundle_catalog: str = Sources.bundle_catalog
    repositories: _Addresses = Sources.repositories
    mirrors: _Addresses = Sources.mirrors
    lfs_servers: _Addresses = Sources.lfs_servers
    download_timeout: float = Field(Sources.download_timeout, gt=0, le=3600)
    check_interval: float = Field(3600, gt=0)

    bus: Annotated[str, AfterValidator(lambda address: Bus(address).address)] = Bus.address
    port_scheme: Literal["fnv", "std"] = "fnv"
    renamed_services: bool = False
    ports: Annotated[dict[str, _Port], BeforeValidator(_table), AfterValidator(_known_services)] = {}

    calibration: Annotated[tuple[_Angle, _Angle, _Angle] | None, BeforeValidator(_three_angles)] = None
    calibrate: bool = False
    focal: float | None = Field(None, gt=0)
    wide_focal: float | None = Field(None, gt=0)
    longitudinal_delay: float = Field(DEFAULT_LONGITUDINAL_DELAY_S, ge=0, le=10)

    @property
    def endpoints(self) -> Bus:
        return Bus(self.bus, self.port_scheme, self.renamed_services, self.ports)

    @property
    def sources(self) -> Sources:
        return Sources(**{name: getattr(self, name) for name in Sources.__annotations__})

    @property
    def engine_options(self) -> EngineOptions:
        return EngineOptions(self.home, self.engine, self.device, self.zero_copy)

    @property
    def optics(self) -> Optics:
        return Optics(self.focal, self.wide_focal)


def load_settings(flags: Mapping[str, Any], environment: Mapping[str, str], file: Path | None = None) -> Settings:
    """A flag that is None, or a variable that is empty, was not given."""
    given = {key: (value, f"{key} in {file}") for key, value in (_read(file) if file else {}).items()}
    variables = {"PARAMS_ROOT": "params_root"} | {f"MODELD_{key.upper()}": key for key in Settings.model_fields}
    given |= {key: (environment[name], name) for name, key in variables.items() if environment.get(name)}
    given |= {key: (value, "--" + key.replace("_", "-")) for key, value in flags.items() if value is not None}
    try:
        return Settings(**{key: value for key, (value, _) in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        value, origin = given[key := str(problem["loc"][0])]
        if problem["type"] == "extra_forbidden":
            raise InputError(f"{origin} is not a setting; {_did_you_mean(key, Settings.model_fields)}") from error
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise InputError(f"{origin} cannot be {value!r}: {reason}") from error


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as opened:
            data = opened.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{file} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a configuration file")
        # Windows editors add a byte-order mark, or save as UTF-16.
        return tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the configuration {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML: {error}") from error
