//! Turns the rows of the tables that JS uses into functions, and calls them by number.

use std::sync::LazyLock;

use coracle::{
    AttentionOptions, BagMode, BagOptions, BoxFuture, ClassOptions, ConvOptions, CtcOptions, DType,
    Device, Index, Indexing, Interpolation, Operand, PadMode, PoolOptions, QuantileMethod,
    Reduction, Resize, Result, RunningStats, SampleMode, SampleOptions, SamplePadding, Scalar,
    ScatterReduce, Tensor,
    autograd::Backward,
    eval,
    fft::{self, Norm, StftOptions},
    linalg::{self, Cutoff, MatrixNorm, QrMode, Triangle},
};
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyOverflowError, PyValueError},
    prelude::*,
    types::PyTuple,
};

use crate::{
    arguments::{Parameter, word},
    errors::OrRaise,
    tensor::Wrapped,
    wait::{in_grad_mode, wait},
};

type Op = fn(&Bound<'_, PyTuple>) -> PyResult<Py<PyAny>>;

macro_rules! words {
    ($($type:ident { $($word:literal => $value:expr,)* })*) => {$(
        impl Parameter<'_> for $type {
            type Held = Self;

            fn hold(given: &Bound<'_, PyAny>) -> PyResult<Self> {
                word(given, &[$(($word, $value)),*])
            }

            fn of(held: &Self) -> Self {
                *held
            }
        }
    )*};
}

macro_rules! ops {
    (const $rows:ident; $(
        $(#[doc = $doc:literal])*
        $($name:ident),+ ($($parameters:tt)*) -> $result:ty
        $(= $body:expr)? $(=> |$method:ident| $wrapper:expr)?;
    )*) => {
        const $rows: &[&[Op]] = &[$(
            row!([$($name)+] ($($parameters)*) $result, ($($body)?) ($($method $wrapper)?))
        ),*];
    };
}

macro_rules! row {
    ([$($name:ident)+] $parameters:tt $result:ty, $body:tt $wrapper:tt) => {
        &[$(|given| op!(given $name $parameters $result, $body $wrapper)),+]
    };
}

macro_rules! op {
    (
        $given:ident $name:ident
        ($($($parameter:ident: $type:ty $(= $default:expr)?),*);*) $result:ty, $($how:tt)*
    ) => {{
        let mut places = 0..;
        $($(
            let $parameter = <$type>::hold(&$given.get_item(places.next().unwrap_or_default())?)
                .map_err(|error| blame($given.py(), &error, stringify!($name), stringify!($parameter)))?;
            let $parameter = <$type>::of(&$parameter);
        )*)*
        let result: Result<$result> = in_grad_mode(|| body!($name($($($parameter),*),*) $($how)*));
        result.or_raise()?.into_python($given.py())
    }};
}

macro_rules! body {
    ($name:ident $parameters:tt () ()) => { Tensor::$name $parameters };
    ($name:ident $parameters:tt ($body:expr) ()) => { $body };
    ($name:ident $parameters:tt () ($method:ident $wrapper:expr)) => {{
        let $method = Tensor::$name;
        $wrapper
    }};
}

macro_rules! later {
    ($($tensor:ident),* => $work:expr) => {{
        $(let $tensor = $tensor.clone();)*
        Ok(Later(Box::pin(async move { $work })))
    }};
}

include!("../../wasm/src/bindings/table.rs");
include!("../../wasm/src/bindings/table_helpers.rs");
include!("../../wasm/src/bindings/science_table.rs");
include!("../../wasm/src/bindings/science_helpers.rs");

/// Calls an op with all its arguments, in the table's order.
#[pyfunction]
#[pyo3(signature = (number, *given))]
pub(crate) fn call(number: usize, given: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
    static ALL: LazyLock<Vec<Op>> =
        LazyLock::new(|| [SCALAR_ROWS, ROWS, MORE_ROWS, LINALG_ROWS, FFT_ROWS].concat().concat());
    ALL[number](given)
}

/// The same error, with the op and the parameter in its message.
fn blame(py: Python<'_>, error: &PyErr, op: &str, parameter: &str) -> PyErr {
    let message = format!("{}: {parameter}: {}", op.trim_start_matches("r#"), error.value(py));
    match error.is_instance_of::<PyOverflowError>(py) {
        true => PyValueError::new_err(message),
        false => PyErr::from_type(error.get_type(py), message),
    }
}

trait Output {
    fn into_python(self, py: Python<'_>) -> PyResult<Py<PyAny>>;
}

/// The call waits for it.
struct Later<T>(BoxFuture<'static, Result<T>>);

macro_rules! outputs {
    ($py:ident; $(<$($generic:ident),*> |$value:pat_param, $type:ty| $plain:expr;)*) => {$(
        impl<$($generic: Output + Send),*> Output for $type {
            fn into_python(self, $py: Python<'_>) -> PyResult<Py<PyAny>> {
                let $value = self;
                $plain.into_py_any($py)
            }
        }
    )*};
}

outputs! { py;
    <> |(), ()| py.None();
    <> |flag, bool| flag;
    <> |text, String| text;
    <> |tensor, Tensor| Wrapped(tensor);
    <> |tensor, Option<Tensor>| tensor.map(Wrapped);
    <> |tensors, Vec<Tensor>| Wrapped::all(tensors);
    <> |(a, b), (Tensor, Tensor)| (Wrapped(a), Wrapped(b));
    <> |(a, b, c), (Tensor, Tensor, Tensor)| (Wrapped(a), Wrapped(b), Wrapped(c));
    <T> |Later(work), Later<T>| wait(py, work)?.into_python(py)?;
}
