//! What flows along the edges of a graph, and the moves that work on the host as on the device.

use std::sync::Arc;

use super::{
    ElementType,
    known::{Known, is_small, strides_of},
};
use crate::{Device, Result, Scalar, Tensor, formats::MAX_RANK};

#[derive(Clone)]
pub(super) enum Data {
    Known(Known),
    Tensor(Tensor),
    /// A list of the other two. Only an op whose row says so ever gets one.
    Sequence(Arc<[Value]>),
}

#[derive(Clone)]
pub(super) struct Value {
    pub element: ElementType,
    pub data: Data,
}

/// A shape that a tensor can have.
pub(super) fn shape_of(sizes: &[i64]) -> Result<Vec<usize>> {
    ensure!(sizes.len() <= MAX_RANK, "{} dimensions are over {MAX_RANK}", sizes.len());
    let span = sizes.iter().fold(1i64, |span, &size| span.saturating_mul(size.max(1)));
    ensure!(sizes.iter().all(|&it| it >= 0), "{sizes:?} is not a shape");
    ensure!(span <= i32::MAX.into(), "the shape {sizes:?} has over {} elements", i32::MAX);
    Ok(sizes.iter().map(|&it| it as usize).collect())
}

pub(super) fn signed(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&it| it as i64).collect()
}

/// A position among `count`, counted from the end if it is negative.
pub(super) fn position(what: &str, given: i64, count: usize) -> Result<usize> {
    let count = count as i64;
    ensure!((-count..count).contains(&given), "the {what} {given} is out of range for {count}");
    Ok(given.rem_euclid(count) as usize)
}

fn no_tensor() -> crate::Error {
    refusal!("it needs a tensor, and gets a sequence")
}

impl Value {
    pub fn known(element: ElementType, known: Known) -> Self {
        Self { element, data: Data::Known(known) }
    }

    pub fn of(element: ElementType, tensor: &Tensor) -> Result<Self> {
        Self::exactly(element, &element.tensor(tensor)?)
    }

    /// For a tensor whose elements need no rounding or wrapping.
    pub fn exactly(element: ElementType, tensor: &Tensor) -> Result<Self> {
        Ok(Self { element, data: Data::Tensor(tensor.to_dtype(element.dtype())?) })
    }

    pub fn sequence(element: ElementType, items: Vec<Self>) -> Result<Self> {
        let fits = |it: &Self| it.element == element && it.as_sequence().is_none();
        ensure!(items.iter().all(fits), "a sequence of {element} holds only tensors of that type");
        Ok(Self { element, data: Data::Sequence(items.into()) })
    }

    pub fn int64(shape: &[usize], numbers: impl IntoIterator<Item = i64>) -> Self {
        Self::known(ElementType::I64, Known::new(shape, numbers.into_iter().map(Scalar::Int)))
    }

    pub fn shape(&self) -> &[usize] {
        match &self.data {
            Data::Known(known) => &known.shape,
            Data::Tensor(tensor) => tensor.shape(),
            Data::Sequence(_) => &[],
        }
    }

    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether one is a clone of the other.
    pub fn is(&self, other: &Self) -> bool {
        let shares_data = match (&self.data, &other.data) {
            (Data::Known(a), Data::Known(b)) => Arc::ptr_eq(&a.numbers, &b.numbers),
            (Data::Tensor(a), Data::Tensor(b)) => a.is(b),
            _ => false,
        };
        shares_data && self.element == other.element && self.shape() == other.shape()
    }

    pub fn as_known(&self) -> Option<&Known> {
        if let Data::Known(known) = &self.data { Some(known) } else { None }
    }

    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Data::Tensor(tensor) = &self.data { Some(tensor) } else { None }
    }

    pub fn as_sequence(&self) -> Option<&[Self]> {
        if let Data::Sequence(items) = &self.data { Some(items) } else { None }
    }

    /// The items of a sequence, or else itself.
    pub fn items(&self) -> &[Self] {
        self.as_sequence().unwrap_or(std::slice::from_ref(self))
    }

    /// Its only element, if the host has it.
    pub fn number(&self) -> Option<f64> {
        self.as_known().filter(|it| it.numbers.len() == 1).map(|it| it.numbers[0].as_f64())
    }

    pub fn tensor(&self, device: &Device) -> Result<Tensor> {
        match &self.data {
            Data::Known(known) => known.tensor(self.element, device),
            Data::Tensor(tensor) => Ok(tensor.clone()),
            Data::Sequence(_) => Err(no_tensor()),
        }
    }

    fn moved(
        &self,
        on_host: impl FnOnce(&Known) -> Known,
        on_device: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        match &self.data {
            Data::Known(known) => Ok(Self::known(self.element, on_host(known))),
            _ => Self::exactly(self.element, &on_device(self.as_tensor().ok_or_else(no_tensor)?)?),
        }
    }

    /// On the device, if what is made of it is too large for the host.
    fn fit_for(&self, shape: &[usize], device: &Device) -> Result<Self> {
        if is_small(shape) {
            Ok(self.clone())
        } else {
            Self::exactly(self.element, &self.tensor(device)?)
        }
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let fits = shape_of(&signed(shape))?.iter().product::<usize>() == self.numel();
        ensure!(fits, "the shape {:?} cannot become {shape:?}", self.shape());
        self.moved(|it| Known { shape: shape.into(), ..it.clone() }, |it| it.reshape(shape))
    }

    pub fn expand(&self, shape: &[usize], device: &Device) -> Result<Self> {
        let shape = Tensor::broadcast_shapes(self.shape(), shape)?;
        self.fit_for(&shape, device)?.moved(|it| it.expand(&shape), |it| it.expand(&shape))
    }

    /// `order` has each axis once.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        let on_host = |it: &Known| {
            let strides = strides_of(&it.shape);
            let (shape, strides): (Vec<_>, Vec<_>) =
                order.iter().map(|&axis| (it.shape[axis], strides[axis])).unzip();
            it.strided(&shape, 0, &strides)
        };
        self.moved(on_host, |it| it.permute(order))
    }

    /// `count` positions along an axis, which all exist.
    pub fn slice(&self, axis: usize, start: i64, count: usize, step: i64) -> Result<Self> {
        let (start, step) = (if count == 0 { 0 } else { start }, if count < 2 { 1 } else { step });
        let on_host = |it: &Known| {
            let (mut shape, mut strides) = (it.shape.clone(), strides_of(&it.shape));
            let first = start * strides[axis];
            (shape[axis], strides[axis]) = (count, step * strides[axis]);
            it.strided(&shape, first, &strides)
        };
        self.moved(on_host, |it| {
            let last = start + (count as i64 - 1) * step;
            match step {
                1.. => it.slice(axis as isize, start, last + 1, step as usize),
                _ => it.slice(axis as isize, last, start + 1, -step as usize)?.flip(axis),
            }
        })
    }

    /// These positions along an axis, which all exist.
    pub fn take(&self, axis: usize, positions: &[usize], device: &Device) -> Result<Self> {
        if let [only] = *positions {
            return self.slice(axis, only as i64, 1, 1);
        }
        let mut shape = self.shape().to_vec();
        shape[axis] = positions.len();
        let on_host = |it: &Known| {
            let (run, mut numbers) = (shape[axis + 1..].iter().product(), Vec::new());
            for block in it.blocks(axis) {
                positions.iter().for_each(|at| numbers.extend(&block[at * run..][..run]));
            }
            Known::new(&shape, numbers)
        };
        self.fit_for(&shape, device)?.moved(on_host, |it| {
            let index = positions.iter().map(|&it| it as i32).collect();
            it.index_select(axis as isize, &Tensor::from_vec(index, positions.len(), device)?)
        })
    }

    /// There is at least one part.
    pub fn concat(parts: &[&Self], axis: i64, device: &Device) -> Result<Self> {
        let (first, axis) = (parts[0], position("axis", axis, parts[0].shape().len())?);
        let mut shape = first.shape().to_vec();
        for part in parts {
            let differs = |at: usize| at != axis && part.shape()[at] != shape[at];
            ensure!(
                part.shape().len() == shape.len()
                    && !(0..shape.len()).any(differs)
                    && part.element == first.element,
                "{} {shape:?} and {} {:?} cannot be joined along the axis {axis}",
                first.element,
                part.element,
                part.shape()
            );
        }
        shape[axis] = parts.iter().fold(0, |sum, it| it.shape()[axis].saturating_add(sum));
        let known: Option<Vec<_>> = parts.iter().map(|it| it.as_known()).collect();
        let Some(known) = known.filter(|_| is_small(&shape)) else {
            let tensors = parts.iter().map(|it| it.tensor(device)).collect::<Result<Vec<_>>>()?;
            return Self::exactly(first.element, &Tensor::cat(&tensors, axis as isize)?);
        };
        let mut rows = vec![Vec::new(); shape[..axis].iter().product()];
        for part in known {
            rows.iter_mut().zip(part.blocks(axis)).for_each(|(row, block)| row.extend(block));
        }
        Ok(Self::known(first.element, Known::new(&shape, rows.concat())))
    }
}
