//! The objects that JS refers to, by number.
//!
//! With wasm-bindgen's own classes, disposing of an object while a promise uses it would throw.
//! Here the promise has a share of the object.

use std::{any::Any, cell::RefCell, rc::Rc};

use coracle::{
    Tensor,
    nn::{Buffer, Parameter},
};
use wasm_bindgen::prelude::*;

#[derive(Default)]
struct Handles {
    objects: Vec<Option<Rc<dyn Any>>>,
    vacant: Vec<u32>,
}

thread_local! {
    static HANDLES: RefCell<Handles> = RefCell::default();
}

pub(super) fn insert<T: Any>(object: T) -> u32 {
    insert_shared(Rc::new(object))
}

fn insert_shared(object: Rc<dyn Any>) -> u32 {
    HANDLES.with_borrow_mut(|Handles { objects, vacant }| {
        let handle = vacant.pop().unwrap_or_else(|| {
            objects.push(None);
            objects.len() as u32 - 1
        });
        objects[handle as usize] = Some(object);
        handle
    })
}

pub(super) fn any(handle: u32) -> Rc<dyn Any> {
    let object = HANDLES.with_borrow(|handles| handles.objects[handle as usize].clone());
    object.expect("the TypeScript refuses what was disposed of")
}

pub(super) fn get<T: Any>(handle: u32) -> Rc<T> {
    any(handle).downcast().expect("the TypeScript checks classes")
}

/// A parameter or a buffer stands for its present value.
pub(super) fn tensor(handle: u32) -> Tensor {
    let object = any(handle);
    if let Some(tensor) = object.downcast_ref::<Tensor>() {
        return tensor.clone();
    }
    object.downcast_ref().map_or_else(|| get::<Buffer>(handle).tensor(), Parameter::tensor)
}

pub(super) fn tensors(handles: &[u32]) -> Vec<Tensor> {
    handles.iter().map(|&handle| tensor(handle)).collect()
}

/// For a handle that JS has given up.
pub(super) fn take_tensor(handle: u32) -> Tensor {
    let tensor = tensor(handle);
    free(handle);
    tensor
}

#[wasm_bindgen]
pub fn free(handle: u32) {
    let _dropped_after_the_borrow = HANDLES.with_borrow_mut(|handles| {
        handles.vacant.push(handle);
        handles.objects[handle as usize].take()
    });
}
