"""Writes tests/data/blocks.safetensors: random blocks of each format, and what the `gguf` package decodes them to."""

import gguf
import numpy as np
from safetensors.numpy import save_file

from common import DATA

FORMATS = ["F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"]
FORMATS += ["Q4_1", "Q5_1", "Q2_K", "Q3_K", "Q5_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
ELEMENTS = 2048


def main() -> None:
    rng = np.random.default_rng(0)
    tensors: dict[str, object] = {}
    for name in FORMATS:
        kind = gguf.GGMLQuantizationType[name]
        block_len, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        count = ELEMENTS // block_len
        blocks = rng.integers(256, size=(2 * count, block_bytes), dtype=np.uint8)
        with np.errstate(invalid="ignore", over="ignore"):
            values = gguf.dequantize(blocks, kind)
        # Random scales may be NaN, whose bits are not specified.
        kept = np.flatnonzero(np.isfinite(values).all(axis=1))[:count]
        tensors |= {f"{name}.bytes": blocks[kept], f"{name}.values": values[kept]}
    save_file(tensors, DATA / "blocks.safetensors")


if __name__ == "__main__":
    main()
