//! Writes the WGSL that converts a value of one lane to what a dtype can hold.

use coracle_shaders::{DOUBLE, DOUBLE_BITS};

use super::shader::ShaderBuilder;
use crate::{
    DType,
    base::{HAS_F64, Lane},
};

impl ShaderBuilder {
    /// Defines the functions that compute in f64, which only some GPUs can compile.
    pub fn define_doubles(&mut self) {
        self.enable_f64();
        self.wgsl_type(Lane::F64);
        self.define("double", DOUBLE.into());
    }

    pub fn convert(&mut self, value: &str, from: Lane, to: DType) -> String {
        match (to, from) {
            (DType::F16 | DType::BF16, _) => {
                format!("decode_{to}(encode_{to}({}))", self.convert(value, from, DType::F32))
            }
            (DType::U8, _) => format!("{} & 0xff", self.convert(value, from, DType::I32)),
            (DType::C64, _) => format!("Complex({}, 0.0)", self.convert(value, from, DType::F32)),
            (DType::Bool, Lane::C64) => format!("i32(!complex_eq({value}, Complex()))"),
            (_, Lane::C64) => format!("{value}.x"),
            (DType::F32, Lane::F64) => {
                self.define("double_bits", DOUBLE_BITS.into());
                format!("f32_of_double({value})")
            }
            (DType::F64, _) | (_, Lane::F64) if HAS_F64 => self.convert_double(value, from, to),
            (DType::Bool, Lane::F32) => format!("i32(magnitude_bits({value}) != 0u)"),
            (DType::Bool, Lane::I64) => format!("i32(long_is_nonzero({value}))"),
            (DType::Bool, _) => format!("i32({value} != 0)"),
            (DType::I64, _) => format!("long_of_{}({value})", from.dtype()),
            (DType::F32, Lane::I64) => format!("f32_of_long({value})"),
            (DType::I32 | DType::U32, Lane::I64) => format!("bitcast<{to}>({value}.x)"),
            (DType::I32 | DType::U32, Lane::F32) => {
                format!("{to}(select({value}, 0.0, is_nan({value})))")
            }
            _ => format!("{to}({value})"),
        }
    }

    fn convert_double(&mut self, value: &str, from: Lane, to: DType) -> String {
        self.define_doubles();
        match (to, from) {
            (DType::F64, Lane::I64) => {
                format!("double_bits(f64(bitcast<i64>(wide_word({value}))))")
            }
            (DType::F64, _) => format!("double_bits(f64({value}))"),
            (DType::Bool, _) => format!("i32(double_size(double({value})) != 0lu)"),
            (DType::I64, _) => format!("long_of_double(double({value}))"),
            _ => format!("{to}(select(double({value}), 0.0, double_is_nan(double({value}))))"),
        }
    }
}
