"""The types of elements."""

import enum


class DType(enum.StrEnum):
    """The type of a tensor's elements. Each has PyTorch's name in `coracle`."""

    float32 = "f32"
    float16 = "f16"
    bfloat16 = "bf16"
    float64 = "f64"
    complex64 = "c64"
    int32 = "i32"
    int64 = "i64"
    uint32 = "u32"
    uint8 = "u8"
    bool = "bool"

    def __repr__(self) -> str:
        return f"coracle.{self.name}"

    __str__ = __repr__
