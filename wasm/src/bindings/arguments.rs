//! Reads an op's arguments as `ts/encode.ts` wrote them. That has checked their types.

use coracle::{Device, Index, NewAxis, Operand, Rest, Scalar, Tensor, step};

use super::ops::Padding;

/// What is left to read.
pub(super) struct Arguments<'a> {
    numbers: &'a [f64],
    /// The same numbers.
    integers: &'a [i64],
    tensors: &'a [Tensor],
    device: Option<&'a Device>,
}

fn take<'a, T>(list: &mut &'a [T], count: usize) -> &'a [T] {
    list.split_off(..count).expect("the TypeScript comes from the same table")
}

impl<'a> Arguments<'a> {
    pub fn new(
        numbers: &'a [f64],
        integers: &'a [i64],
        tensors: &'a [Tensor],
        device: Option<&'a Device>,
    ) -> Self {
        Self { numbers, integers, tensors, device }
    }

    fn numbers(&mut self, count: usize) -> (&'a [f64], &'a [i64]) {
        (take(&mut self.numbers, count), take(&mut self.integers, count))
    }

    fn list(&mut self) -> (&'a [f64], &'a [i64]) {
        let count = usize::read(self);
        self.numbers(count)
    }
}

pub(super) trait Parameter<'a> {
    fn read(arguments: &mut Arguments<'a>) -> Self;
}

macro_rules! parameters {
    ($lifetime:lifetime, $arguments:ident; $($type:ty => $value:expr;)*) => {$(
        impl<$lifetime> Parameter<$lifetime> for $type {
            #[inline(never)]
            fn read($arguments: &mut Arguments<$lifetime>) -> Self {
                $value
            }
        }
    )*};
}

parameters! { 'a, it;
    f64 => it.numbers(1).0[0];
    f32 => f64::read(it) as f32;
    i64 => it.numbers(1).1[0];
    i32 => f64::read(it) as i32;
    isize => f64::read(it) as isize;
    usize => f64::read(it) as usize;
    bool => i64::read(it) != 0;
    &'a [f64] => it.list().0;
    &'a [i64] => it.list().1;
    Vec<usize> => it.list().0.iter().map(|&size| size as usize).collect();
    String => it.list().1.iter().filter_map(|&code| char::from_u32(code as u32)).collect();
    Padding<'a> => Padding(Option::read(it));
    &'a Device => it.device.expect("the TypeScript passes the default device");
    &'a Tensor => &take(&mut it.tensors, 1)[0];
    &'a [Tensor] => {
        let count = usize::read(it);
        take(&mut it.tensors, count)
    };
    Scalar => match i64::read(it) {
        0 => Scalar::Bool(bool::read(it)),
        1 => Scalar::Int(i64::read(it)),
        2 => Scalar::Float(f64::read(it)),
        _ => Scalar::Int(i64::read(it) << 32 | i64::read(it)),
    };
    Operand<'a> => match bool::read(it) {
        true => <&Tensor>::read(it).into(),
        false => Scalar::read(it).into(),
    };
    Index => match i64::read(it) {
        0 => i64::read(it).into(),
        1 => step(i64::read(it)..i64::read(it), usize::read(it)),
        2 => <&Tensor>::read(it).into(),
        3 => NewAxis.into(),
        _ => Rest.into(),
    };
    Vec<Index> => (0..usize::read(it)).map(|_| Index::read(it)).collect();
}

impl<'a, T: Parameter<'a>> Parameter<'a> for Option<T> {
    fn read(arguments: &mut Arguments<'a>) -> Self {
        bool::read(arguments).then(|| T::read(arguments))
    }
}
