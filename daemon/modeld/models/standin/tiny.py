"""The least network whose outputs depend on all of its inputs. It compiles in seconds."""

from modeld.models.standin.builder import Builder
from modeld.models.standin.interface import FEATURES, OUTPUT_SIZE, BodyInputs

_WIDTH = 32


def tiny_body(b: Builder, inputs: BodyInputs) -> str:
    patches = b.gelu(b.conv(inputs.images, 24, 4, 3, stride=16))
    x = b.linear(b.reshape(patches, 1, -1), 4 * 8 * 16, _WIDTH)
    for value, size, gain in (
        (inputs.features, 24 * FEATURES, 0.5),
        (inputs.desire, 200, 7),
        (inputs.traffic_convention, 2, 0.5),
    ):
        x = b.op("Add", x, b.linear(b.reshape(value, 1, size), size, _WIDTH, gain))
    return b.linear(b.op("Tanh", x), _WIDTH, OUTPUT_SIZE)
