//! Python's values, as the types that the table of ops names.

use coracle::{Index, NewAxis, Operand, Rest, Scalar, Tensor, linalg::MatrixNorm, step};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::{PyBool, PyEllipsis, PyFloat, PySlice},
};

use crate::{
    device::Device,
    ops::Padding,
    tensor::{Wrapped, is_tensor},
};

type Given<'a, 'py> = &'a Bound<'py, PyAny>;

/// A type that may borrow from what is held for the length of the call.
pub(crate) trait Parameter<'a> {
    type Held: 'a;

    fn hold(given: Given<'_, '_>) -> PyResult<Self::Held>;

    fn of(held: &'a Self::Held) -> Self;
}

macro_rules! parameters {
    ($lifetime:lifetime, $given:ident, $held:ident; $($type:ty: $holder:ty = $hold:expr => $of:expr;)*) => {$(
        impl<$lifetime> Parameter<$lifetime> for $type {
            type Held = $holder;

            fn hold($given: Given<'_, '_>) -> PyResult<$holder> {
                $hold
            }

            fn of($held: &$lifetime $holder) -> Self {
                $of
            }
        }
    )*};
}

parameters! { 'a, given, held;
    f64: f64 = given.extract() => *held;
    f32: f32 = given.extract() => *held;
    i64: i64 = given.extract() => *held;
    i32: i32 = given.extract() => *held;
    isize: isize = given.extract() => *held;
    usize: usize = given.extract() => *held;
    bool: bool = given.extract() => *held;
    String: String = given.extract() => held.clone();
    &'a [f64]: Vec<f64> = one_or_more(given) => held;
    &'a [i64]: Vec<i64> = one_or_more(given) => held;
    Vec<usize>: Vec<usize> = one_or_more(given) => held.clone();
    Padding<'a>: Option<Vec<i64>> = padding(given) => Padding(held.as_deref());
    &'a coracle::Device: Device = Ok(given.extract()?) => &held.0;
    &'a Tensor: Wrapped = given.extract() => &held.0;
    &'a [Tensor]: Vec<Tensor> = tensors(given) => held;
    Scalar: Scalar = scalar(given) => *held;
    Operand<'a>: Result<Wrapped, Scalar> = operand(given) => match held {
        Ok(tensor) => (&tensor.0).into(),
        Err(number) => (*number).into(),
    };
    Vec<Index>: Vec<Index> = given.try_iter()?.map(|it| index(&it?)).collect() => held.clone();
    MatrixNorm: MatrixNorm = matrix_norm(given) => *held;
}

impl<'a, T: Parameter<'a>> Parameter<'a> for Option<T> {
    type Held = Option<T::Held>;

    fn hold(given: Given<'_, '_>) -> PyResult<Self::Held> {
        (!given.is_none()).then(|| T::hold(given)).transpose()
    }

    fn of(held: &'a Self::Held) -> Self {
        held.as_ref().map(T::of)
    }
}

/// The value that a word stands for.
pub(crate) fn word<T: Copy>(given: Given<'_, '_>, words: &[(&str, T)]) -> PyResult<T> {
    let text = given.extract::<&str>().ok();
    words.iter().find(|it| Some(it.0) == text).map(|it| it.1).ok_or_else(|| {
        let known: Vec<_> = words.iter().map(|it| it.0).collect();
        PyValueError::new_err(format!("{given:?} is not one of {}", known.join(", ")))
    })
}

/// `None` is no number at all, as in `sum(dim=None)`.
fn one_or_more<'py, T: FromPyObjectOwned<'py>>(given: Given<'_, 'py>) -> PyResult<Vec<T>> {
    if given.is_none() {
        return Ok(Vec::new());
    }
    let one = |it: Given<'_, 'py>| it.extract::<T>().map_err(Into::into);
    match given.try_iter() {
        Ok(items) => items.map(|it| one(&it?)).collect(),
        Err(_) => Ok(vec![one(given)?]),
    }
}

fn tensors(given: Given<'_, '_>) -> PyResult<Vec<Tensor>> {
    let all = if is_tensor(given)? { vec![given.extract()?] } else { given.extract()? };
    Ok(Wrapped::unwrapped(all))
}

fn padding(given: Given<'_, '_>) -> PyResult<Option<Vec<i64>>> {
    match given.extract::<&str>() {
        Ok(_) => Ok(word(given, &[("same", None), ("valid", Some(0))])?.map(|it| vec![it])),
        Err(_) => one_or_more(given).map(Some),
    }
}

fn scalar(given: Given<'_, '_>) -> PyResult<Scalar> {
    if given.is_instance_of::<PyFloat>() {
        return given.extract().map(Scalar::Float);
    }
    // NumPy's numbers have a shape too, which is empty.
    if given.getattr_opt("shape")?.is_some_and(|it| it.is_truthy().unwrap_or(true)) {
        let kind = given.get_type().fully_qualified_name()?;
        return Err(PyTypeError::new_err(format!("convert the {kind} with coracle.tensor first")));
    }
    let flag = given.extract().map(Scalar::Bool);
    match given.hasattr("__index__")? {
        true => flag.or_else(|_| given.extract().map(Scalar::Int)),
        false => flag.or_else(|_| given.extract().map(Scalar::Float)),
    }
}

fn operand(given: Given<'_, '_>) -> PyResult<Result<Wrapped, Scalar>> {
    if is_tensor(given)? { given.extract().map(Ok) } else { scalar(given).map(Err) }
}

fn index(given: Given<'_, '_>) -> PyResult<Index> {
    if let Ok(slice) = given.cast::<PySlice>() {
        let part = |name, usual| {
            Ok::<i64, PyErr>(slice.getattr(name)?.extract::<Option<_>>()?.unwrap_or(usual))
        };
        let stride = usize::try_from(part("step", 1)?)
            .map_err(|_| PyValueError::new_err("a step must be positive; see flip"))?;
        Ok(step(part("start", 0)?..part("stop", i64::MAX)?, stride))
    } else if given.is_none() {
        Ok(NewAxis.into())
    } else if given.is_instance_of::<PyEllipsis>() {
        Ok(Rest.into())
    } else if given.is_instance_of::<PyBool>() {
        Err(PyTypeError::new_err("a bool is no index"))
    } else if is_tensor(given)? {
        Ok((&given.extract::<Wrapped>()?.0).into())
    } else {
        given.extract::<i64>().map(Into::into)
    }
}

fn matrix_norm(given: Given<'_, '_>) -> PyResult<MatrixNorm> {
    let words = [("fro", MatrixNorm::Frobenius), ("nuc", MatrixNorm::Nuclear)];
    given.extract().map(MatrixNorm::Order).or_else(|_| word(given, &words))
}
