//! Recognises the norms, GELU and attention that exporters spell out.
//!
//! The last node of a pattern gets a shortcut. The nodes before it still run, which costs nothing,
//! since nobody asks for their lazy results. So if shapes or numbers turn out not to fit, or another
//! node reads from the middle of the pattern, all is there.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use rustc_hash::FxHashMap;

use super::{
    ElementType,
    graph::{Node, Slot},
    masks::attend_within,
    run::Run,
    value::Value,
};
use crate::{Result, Tensor};

type Fuse = fn(&Found<'_>) -> Result<Option<Tensor>>;

/// A small letter names a value, and `d=` the result of an op. `{a|b}` makes a pattern for each choice.
const PATTERNS: &[(&str, Fuse)] = &[
    ("Div(d=Sub(x,m=ReduceMean(x)),Sqrt(Add(v=ReduceMean({Pow(d,p)|Mul(d,d)}),e)))", norm),
    ("Div(x,Sqrt(Add(v=ReduceMean({Pow(x,p)|Mul(x,x)}),e)))", norm),
    ("Mul(x,{Reciprocal(|Div(u,}Sqrt(Add(v=ReduceMean({Pow(x,p)|Mul(x,x)}),e))))", norm),
    ("Mul(Mul(x,Add(Erf({Div(x,r)|Mul(x,s)}),u)),h)", gelu),
    ("Mul(Mul(x,h),Add(Erf({Div(x,r)|Mul(x,s)}),u))", gelu),
    ("Mul(x,Mul(h,Add(Erf({Div(x,r)|Mul(x,s)}),u)))", gelu),
    ("MatMul(w=Softmax({MatMul(q,k)|Div(MatMul(q,k),d)|Mul(MatMul(q,k),f)}),v)", attention),
    ("MatMul(w=Softmax(Add({MatMul(q,k)|Div(MatMul(q,k),d)|Mul(MatMul(q,k),f)},m)),v)", attention),
    ("MatMul(Where(IsNaN(w=Softmax(Add(MatMul(q,k),m))),z,w),v)", attention),
];

/// What a letter must be, if a pattern has it.
const NUMBERS: [(char, f64); 6] =
    [('p', 2.0), ('u', 1.0), ('h', 0.5), ('z', 0.0), ('r', SQRT_2), ('s', FRAC_1_SQRT_2)];

#[derive(Clone)]
pub(super) struct Shortcut {
    fuse: Fuse,
    named: Vec<(char, Slot)>,
    /// That of the pattern's softmax.
    axis: i64,
}

struct Found<'a> {
    named: Vec<(char, Value)>,
    axis: i64,
    run: &'a Run<'a>,
}

fn spelled_out(pattern: &str) -> Vec<String> {
    let Some((before, rest)) = pattern.split_once('{') else { return vec![pattern.into()] };
    let (choices, after) = rest.split_once('}').expect("braces come in pairs");
    choices.split('|').flat_map(|it| spelled_out(&format!("{before}{it}{after}"))).collect()
}

/// Splits at the commas that are within no brackets.
fn arguments(list: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_between = |letter| {
        depth += i32::from(letter == '(') - i32::from(letter == ')');
        letter == ',' && depth == 0
    };
    list.split(is_between).collect()
}

struct Matcher<'a> {
    makers: FxHashMap<Slot, &'a Node>,
    opset: i64,
}

impl Matcher<'_> {
    /// Every way in which the value in a slot is what the pattern says.
    fn matches(&self, pattern: &str, slot: Slot, mut found: Shortcut) -> Vec<Shortcut> {
        if let Some(letter) = pattern.chars().next().filter(char::is_ascii_lowercase) {
            match found.named.iter().find(|(it, _)| *it == letter) {
                Some(&(_, other)) if other != slot => return Vec::new(),
                Some(_) => {}
                None => found.named.push((letter, slot)),
            }
            let Some(rest) = pattern.get(2..) else { return vec![found] };
            return self.matches(rest, slot, found);
        }
        let (op, list) = pattern[..pattern.len() - 1].split_once('(').expect("an op has arguments");
        let Some(node) = self.makers.get(&slot).filter(|it| it.op.name == op) else {
            return Vec::new();
        };
        if op == "Softmax" {
            found.axis = node.int("axis", if self.opset < 13 { 1 } else { -1 });
        }
        let inputs: Vec<_> = node.inputs.iter().flatten().copied().collect();
        let swapped = ["Add", "Mul"].contains(&op).then(|| vec![inputs[1], inputs[0]]);
        let in_order = |inputs: Vec<Slot>| {
            arguments(list).into_iter().zip(inputs).fold(vec![found.clone()], |ways, (it, slot)| {
                ways.into_iter().flat_map(|way| self.matches(it, slot, way)).collect()
            })
        };
        [inputs].into_iter().chain(swapped).flat_map(in_order).collect()
    }
}

pub(super) fn find(nodes: &mut [Node], opset: i64) {
    let output = |node: &Node| node.outputs.first().copied().flatten();
    let makers = nodes.iter().filter_map(|it| Some((output(it)?, it))).collect();
    let (matcher, mut all) = (Matcher { makers, opset }, vec![Vec::new(); nodes.len()]);
    for &(choices, fuse) in PATTERNS {
        for pattern in spelled_out(choices) {
            for (shortcuts, slot) in all.iter_mut().zip(nodes.iter().map(output)) {
                let start = Shortcut { fuse, named: Vec::new(), axis: 0 };
                shortcuts.extend(
                    slot.map(|it| matcher.matches(&pattern, it, start)).unwrap_or_default(),
                );
            }
        }
    }
    nodes.iter_mut().zip(all).for_each(|(node, shortcuts)| node.shortcuts = shortcuts);
}

impl Shortcut {
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.named.iter().map(|&(_, slot)| slot)
    }

    pub fn mask(&self) -> Option<Slot> {
        let slot = |letter| self.named.iter().find(|it| it.0 == letter).map(|it| it.1);
        slot('q').and(slot('m'))
    }

    pub fn take(&self, run: &Run<'_>) -> Result<Option<Value>> {
        let named = self.named.iter().map(|&(letter, slot)| Ok((letter, run.get(slot)?)));
        let found = Found { named: named.collect::<Result<_>>()?, axis: self.axis, run };
        let element = found.named[0].1.element;
        let is_near = |&(letter, wanted): &(char, f64)| {
            let rounded = element.number(wanted.into()).map(|it| it.as_f64());
            found.get(letter).is_none() || found.number(letter) == rounded
        };
        // The fused ops take their settings in f32, and have no kernels for f64 anyway.
        if !element.is_float() || element == ElementType::F64 || !NUMBERS.iter().all(is_near) {
            return Ok(None);
        }
        (self.fuse)(&found)?.map(|it| Value::of(element, &it)).transpose()
    }
}

impl Found<'_> {
    fn get(&self, letter: char) -> Option<&Value> {
        self.named.iter().find(|(it, _)| *it == letter).map(|(_, value)| value)
    }

    fn tensor(&self, letter: char) -> Result<Tensor> {
        self.get(letter).expect("the pattern has it").tensor(self.run.context.device)
    }

    /// With more dimensions than the pattern's first value, it would change the result's shape.
    fn number(&self, letter: char) -> Option<f64> {
        self.get(letter).filter(|it| it.shape().len() <= self.named[0].1.shape().len())?.number()
    }
}

fn norm(found: &Found<'_>) -> Result<Option<Tensor>> {
    let x = found.tensor('x')?;
    let (Some((&last, rows)), Some(eps)) = (x.shape().split_last(), found.number('e')) else {
        return Ok(None);
    };
    let is_by_row = |letter| found.get(letter).is_none_or(|it| it.shape() == [rows, &[1]].concat());
    match found.get('m') {
        _ if !(is_by_row('m') && is_by_row('v')) => Ok(None),
        Some(_) => x.layer_norm(last, None, None, eps as f32).map(Some),
        None => x.rms_norm(last, None, eps as f32).map(Some),
    }
}

fn gelu(found: &Found<'_>) -> Result<Option<Tensor>> {
    found.tensor('x')?.gelu().map(Some)
}

fn attention(found: &Found<'_>) -> Result<Option<Tensor>> {
    let [query, key, value, weights] = ['q', 'k', 'v', 'w'].map(|it| found.tensor(it));
    let (query, key, value, weights) = (query?, key?, value?, weights?);
    let (rank, scale) =
        (weights.ndim(), |it| found.get(it).map_or(Some(1.0), |_| found.number(it)));
    let shares_batch =
        |it: &Tensor| it.ndim() == rank && it.shape()[..rank - 2] == weights.shape()[..rank - 2];
    let fits = (3..=4).contains(&rank)
        && [-1, rank as i64 - 1].contains(&found.axis)
        && [&query, &key, &value].into_iter().all(shares_batch)
        && weights.shape()[rank - 2..] == [query.shape()[rank - 2], key.shape()[rank - 1]]
        && value.shape()[rank - 2] == key.shape()[rank - 1]
        && found.get('m').is_none_or(|it| it.element != ElementType::Bool);
    let (true, Some(factor), Some(divisor)) = (fits, scale('f'), scale('d')) else {
        return Ok(None);
    };
    let with_batch = |it: Tensor| if rank == 3 { it.unsqueeze(0) } else { Ok(it) };
    let operands = [with_batch(query)?, with_batch(key.transpose(-2, -1)?)?, with_batch(value)?];
    let mixed =
        attend_within(found.get('m'), &operands, (factor / divisor) as f32, &found.run.context)?;
    mixed.map(|it| if rank == 3 { it.squeeze(0) } else { Ok(it) }).transpose()
}
