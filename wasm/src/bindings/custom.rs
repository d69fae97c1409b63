//! Custom ops, whose rules are JS functions.

use coracle::{CustomGradient, CustomItem, CustomOp, DType, Error, Result, Tensor};
use js_sys::{Array, Function, Uint32Array};
use wasm_bindgen::prelude::*;

use super::{
    handles::{self, get, insert},
    ops,
    results::{Output, thrown},
};
use crate::js::{Thrown, describe};

/// The TypeScript wraps each rule, and checks what it returns.
fn call<T: JsCast>(rule: &Function, arguments: JsValue) -> Result<T> {
    let answer = rule.call1(&JsValue::NULL, &arguments);
    answer.map(JsCast::unchecked_into).map_err(|it| Error::invalid("custom op", describe(&it)))
}

fn sizes(shape: &[usize]) -> JsValue {
    shape.iter().map(|&size| JsValue::from(size)).collect::<Array>().into()
}

fn words(item: &CustomItem<'_>, at: usize, dtype: DType) -> Result<Uint32Array> {
    Ok(Uint32Array::from(match dtype {
        DType::F32 => bytemuck::cast_slice(item.input::<f32>(at)?),
        DType::I32 => bytemuck::cast_slice(item.input::<i32>(at)?),
        _ => item.input::<u32>(at)?,
    }))
}

/// `cpu` takes each input's words and shape, and the length of the result, and gives its words.
fn with_cpu(op: CustomOp, cpu: Function, inputs: Vec<DType>, result: DType) -> CustomOp {
    let compute = move |item: &CustomItem<'_>, result: &mut [u32]| {
        let arguments = Array::of1(&result.len().into());
        for (at, &dtype) in inputs.iter().enumerate() {
            arguments.push(&Array::of2(&words(item, at, dtype)?.into(), &sizes(item.shape(at))));
        }
        call::<Uint32Array>(&cpu, arguments.into()).map(|words| words.copy_to(result))
    };
    match result {
        DType::F32 => {
            op.cpu(move |item, it: &mut [f32]| compute(item, bytemuck::cast_slice_mut(it)))
        }
        DType::I32 => {
            op.cpu(move |item, it: &mut [i32]| compute(item, bytemuck::cast_slice_mut(it)))
        }
        _ => op.cpu(compute),
    }
}

/// `gradient` owns the handles that it takes, and gives up those that it returns.
fn pull(gradient: &Function, given: &CustomGradient<'_>) -> Result<Vec<Option<Tensor>>> {
    let tensors: Vec<_> =
        [given.grad, given.result].into_iter().chain(given.inputs).cloned().collect();
    let take = |handle: f64| handles::take_tensor(handle as u32);
    Ok(call::<Array>(gradient, tensors.into_js())?.iter().map(|it| it.as_f64().map(take)).collect())
}

#[wasm_bindgen(js_name = copyHandle)]
pub fn copy_handle(tensor: u32) -> u32 {
    insert(handles::tensor(tensor))
}

/// `texts` are the name, the WGSL and the inputs' names. `numbers` are the threads, which may be 0,
/// the result's dtype, and each input's dtype and dimensions.
#[wasm_bindgen(js_name = newCustomOp)]
pub fn new_custom_op(
    texts: &Array,
    numbers: &[u32],
    shape: Function,
    gradient: Option<Function>,
    cpu: Option<Function>,
) -> u32 {
    let text = |at: usize| texts.get(at as u32).as_string().unwrap_or_default();
    let (result, mut dtypes) = (ops::dtype(numbers[1]), Vec::new());
    let mut op = CustomOp::new(text(0), text(1)).dtype(result).shape(move |items| {
        let shapes = items.iter().map(|it| sizes(it)).collect::<Array>();
        let sizes = call::<Uint32Array>(&shape, shapes.into())?.to_vec();
        Ok(sizes.iter().map(|&size| size as usize).collect())
    });
    for (at, input) in numbers[2..].chunks(2).enumerate() {
        dtypes.push(ops::dtype(input[0]));
        op = op.input(text(at + 2), dtypes[at], input[1] as usize);
    }
    if numbers[0] > 0 {
        op = op.workgroup(numbers[0] as usize);
    }
    if let Some(gradient) = gradient {
        op = op.gradient(move |given| pull(&gradient, given));
    }
    insert(match cpu {
        Some(cpu) => with_cpu(op, cpu, dtypes, result),
        None => op,
    })
}

#[wasm_bindgen(js_name = applyCustomOp)]
pub fn apply_custom_op(op: u32, inputs: &[u32], is_recording: bool) -> Thrown<u32> {
    let inputs = handles::tensors(inputs);
    let inputs: Vec<_> =
        inputs.into_iter().map(|it| if is_recording { it } else { it.detach() }).collect();
    get::<CustomOp>(op).apply(&inputs.iter().collect::<Vec<_>>()).map(insert).map_err(thrown)
}
