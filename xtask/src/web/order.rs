//! Orders a module's functions for gzip, which sees only the last 32 kB.

use std::{collections::HashMap, convert::Infallible};

use anyhow::Result;
use wasm_encoder::{
    CodeSection, FunctionSection, Module,
    reencode::{self, Reencode},
};
use wasmparser::{CodeSectionReader, FunctionSectionReader, Parser, Payload, TypeRef};

/// Functions are alike if they share phrases of so many bytes.
const PHRASE: usize = 6;
/// A phrase that more functions have is always near.
const COMMON: usize = 1000;
/// After so many bytes a phrase is worth 1/e of what it was.
const REACH: f32 = 16_000.0;

/// The same module, but for the order of its functions.
pub(super) fn with_like_functions_together(wasm: &[u8]) -> Result<Vec<u8>> {
    let (mut imported, mut bodies) = (0, Vec::new());
    for payload in Parser::new(0).parse_all(wasm) {
        match payload? {
            Payload::ImportSection(section) => {
                for import in section.into_imports() {
                    imported += u32::from(matches!(import?.ty, TypeRef::Func(_)));
                }
            }
            Payload::CodeSectionEntry(body) => bodies.push(body.as_bytes()),
            _ => {}
        }
    }
    let order = by_likeness(&bodies);
    let mut indices: Vec<u32> = (0..imported + order.len() as u32).collect();
    for (new, old) in (imported..).zip(&order) {
        indices[imported as usize + old] = new;
    }
    let mut module = Module::new();
    Reordering { order, indices }.parse_core_module(&mut module, Parser::new(0), wasm)?;
    Ok(module.finish())
}

/// Each next function is the one with the largest share of phrases that were seen lately.
fn by_likeness(bodies: &[&[u8]]) -> Vec<usize> {
    let (mut numbers, mut owners) = (HashMap::new(), Vec::<Vec<usize>>::new());
    let mut phrases = vec![Vec::new(); bodies.len()];
    for (function, body) in bodies.iter().enumerate() {
        for phrase in body.windows(PHRASE) {
            let number = *numbers.entry(phrase).or_insert(owners.len());
            owners.resize(numbers.len(), Vec::new());
            if owners[number].last() != Some(&function) {
                owners[number].push(function);
                phrases[function].push(number);
            }
        }
    }
    // Somewhat less than their counts, or the smallest functions would always win.
    let sizes: Vec<_> = phrases.iter().map(|it| (it.len() as f32 + 20.0).powf(0.8)).collect();
    let (mut scores, mut seen_at) = (vec![0f32; bodies.len()], vec![f32::MIN; owners.len()]);
    let (mut left, mut order, mut end): (Vec<_>, _, _) =
        ((0..bodies.len()).collect(), Vec::new(), 0.0);
    while let Some(best) =
        (0..left.len()).max_by(|&a, &b| scores[left[a]].total_cmp(&scores[left[b]]))
    {
        let function = left.swap_remove(best);
        order.push(function);
        let len = bodies[function].len() as f32;
        let fading = (-len / REACH).exp();
        end += len;
        scores.iter_mut().for_each(|it| *it *= fading);
        for &phrase in phrases[function].iter().filter(|&&it| owners[it].len() <= COMMON) {
            let gain = (1.0 - ((seen_at[phrase] - end) / REACH).exp())
                / (owners[phrase].len() as f32).cbrt();
            owners[phrase].iter().for_each(|&it| scores[it] += gain / sizes[it]);
            seen_at[phrase] = end;
        }
    }
    order
}

struct Reordering {
    /// The old places of the module's own functions.
    order: Vec<usize>,
    /// The new index for each old one. The imported functions come first.
    indices: Vec<u32>,
}

type Reencoded<T> = Result<T, reencode::Error>;

impl Reencode for Reordering {
    type Error = Infallible;

    fn function_index(&mut self, old: u32) -> Reencoded<u32> {
        Ok(self.indices[old as usize])
    }

    fn parse_function_section(
        &mut self,
        new: &mut FunctionSection,
        old: FunctionSectionReader<'_>,
    ) -> Reencoded<()> {
        let types = old.into_iter().collect::<Result<Vec<_>, _>>()?;
        for &function in &self.order {
            new.function(types[function]);
        }
        Ok(())
    }

    fn parse_code_section(
        &mut self,
        new: &mut CodeSection,
        old: CodeSectionReader<'_>,
    ) -> Reencoded<()> {
        let bodies = old.into_iter().collect::<Result<Vec<_>, _>>()?;
        self.order
            .clone()
            .into_iter()
            .try_for_each(|it| self.parse_function_body(new, bodies[it].clone()))
    }
}

#[test]
fn like_functions_become_neighbours() {
    let order = by_likeness(&[
        b"a coracle of wicker",
        b"0123456789",
        b"one coracle of hide",
        b"23456789012",
    ]);
    let place = |function| order.iter().position(|&it| it == function).unwrap();
    assert_eq!([place(0).abs_diff(place(2)), place(1).abs_diff(place(3))], [1, 1]);
}

#[test]
fn an_export_follows_its_function() -> Result<()> {
    use wasm_encoder::{
        EntityType, ExportKind, ExportSection, Function, ImportSection, TypeSection,
    };

    let (mut types, mut imports) = (TypeSection::new(), ImportSection::new());
    types.ty().function([], []);
    imports.import("page", "log", EntityType::Function(0));
    let (mut functions, mut exports, mut code) =
        (FunctionSection::new(), ExportSection::new(), CodeSection::new());
    for index in 1..4 {
        let mut body = Function::new([]);
        body.instructions().i32_const(index).drop().call(0).end();
        functions.function(0);
        exports.export(&index.to_string(), ExportKind::Func, index as u32);
        code.function(&body);
    }
    let mut module = Module::new();
    module.section(&types).section(&imports).section(&functions).section(&exports).section(&code);
    let (wasm, mut exported, mut constants) =
        (with_like_functions_together(&module.finish())?, Vec::new(), vec![0]);
    for payload in Parser::new(0).parse_all(&wasm) {
        match payload? {
            Payload::ExportSection(all) => exported = all.into_iter().collect::<Result<_, _>>()?,
            Payload::CodeSectionEntry(body) => constants.push(body.as_bytes()[2]),
            _ => {}
        }
    }
    assert_ne!(constants, [0, 1, 2, 3]);
    assert_eq!(
        exported.iter().map(|it| constants[it.index as usize]).collect::<Vec<_>>(),
        [1, 2, 3]
    );
    Ok(())
}
