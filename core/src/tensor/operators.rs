//! `+`, `-`, `*` and `/`. They panic where the method of the same name returns an error.

use super::{Operand, Tensor};
use crate::Result;

#[track_caller]
fn or_panic(result: Result<Tensor>) -> Tensor {
    match result {
        Ok(tensor) => tensor,
        Err(error) => panic!("{error}"),
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident, reversed $reversed:ident;)*) => {$(
        operators!(@tensor $trait $method, Tensor);
        operators!(@tensor $trait $method, &Tensor);
        // One type of each kind, so that a literal's type is inferred.
        operators!(@number $trait $method $reversed, f64, Tensor);
        operators!(@number $trait $method $reversed, f64, &Tensor);
        operators!(@number $trait $method $reversed, i32, Tensor);
        operators!(@number $trait $method $reversed, i32, &Tensor);
    )*};
    (@tensor $trait:ident $method:ident, $tensor:ty) => {
        impl<'a, T: Into<Operand<'a>>> std::ops::$trait<T> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                or_panic(Tensor::$method(&self, other))
            }
        }
    };
    (@number $trait:ident $method:ident $reversed:ident, $number:ty, $tensor:ty) => {
        impl std::ops::$trait<$tensor> for $number {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, tensor: $tensor) -> Tensor {
                or_panic(Tensor::$reversed(&tensor, self))
            }
        }
    };
}

operators! {
    Add::add, reversed add;
    Sub::sub, reversed rsub;
    Mul::mul, reversed mul;
    Div::div, reversed rdiv;
}

impl std::ops::Neg for &Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        or_panic(Tensor::neg(self))
    }
}

impl std::ops::Neg for Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        -&self
    }
}
