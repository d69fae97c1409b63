//! Translates every shader that the other tests made, as wgpu would for Metal, DX12 and Vulkan.

use std::{fs, process::Command};

use coracle_tests::harness::{Need, Outcome, Suite, spirv_val};
use naga::{
    AddressSpace, Block, Expression, Module, Statement, TypeInner,
    back::{hlsl, msl, spv},
    valid::{Capabilities, FunctionInfo, ModuleInfo, ValidationFlags, Validator},
};

use crate::shaders::{FOR_MATRIX_UNITS, recorded};

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu, Need::SpirvVal], every_shader_translates);
    suite.add(&[], what_fxc_lacks_is_noticed);
}

/// FXC's shader model has no subgroups, f16 or matrix units.
const FXC: Capabilities = Capabilities::empty();

fn validated(module: &Module, capabilities: Capabilities) -> Outcome<ModuleInfo> {
    Ok(Validator::new(ValidationFlags::all(), capabilities).validate(module)?)
}

fn to_hlsl(module: &Module, info: &ModuleInfo, shader_model: hlsl::ShaderModel) -> Outcome {
    let (options, pipeline) =
        (hlsl::Options { shader_model, ..Default::default() }, Default::default());
    let written =
        hlsl::Writer::new(String::new(), &options, &pipeline).write(module, info, None)?;
    Ok(written.entry_point_names.into_iter().try_for_each(|it| it.map(drop))?)
}

fn to_msl(module: &Module, info: &ModuleInfo) -> Outcome {
    let options = msl::Options { lang_version: (2, 4), ..Default::default() };
    let (_, written) = msl::write_string(module, info, &options, &Default::default())?;
    Ok(written.entry_point_names.into_iter().try_for_each(|it| it.map(drop))?)
}

/// FXC cannot store to a part of a vector or a matrix that is chosen at run time.
fn stores_to_a_chosen_lane(
    module: &Module,
    function: &naga::Function,
    info: &FunctionInfo,
    block: &Block,
) -> bool {
    let within = |block| stores_to_a_chosen_lane(module, function, info, block);
    let is_chosen = |mut pointer| loop {
        match function.expressions[pointer] {
            Expression::AccessIndex { base, .. } => pointer = base,
            Expression::Access { base, .. } => {
                let whole = info[base].ty.inner_with(&module.types).pointer_base_type();
                let whole = whole.as_ref().map(|it| it.inner_with(&module.types));
                if matches!(whole, Some(TypeInner::Vector { .. } | TypeInner::Matrix { .. })) {
                    break true;
                }
                pointer = base;
            }
            _ => break false,
        }
    };
    block.iter().any(|statement| match statement {
        Statement::Store { pointer, .. } => is_chosen(*pointer),
        Statement::Block(block) => within(block),
        Statement::If { accept, reject, .. } => within(accept) || within(reject),
        Statement::Loop { body, continuing, .. } => within(body) || within(continuing),
        Statement::Switch { cases, .. } => cases.iter().any(|case| within(&case.body)),
        _ => false,
    })
}

fn suits_fxc(module: &Module) -> Outcome {
    let info = validated(module, FXC)?;
    let functions = module.functions.iter().map(|(handle, it)| (it, &info[handle]));
    let main = (&module.entry_points[0].function, info.get_entry_point(0));
    for (function, info) in functions.chain([main]) {
        if stores_to_a_chosen_lane(module, function, info, &function.body) {
            return Err(
                format!("{:?} stores to a lane that is chosen at run time", function.name).into()
            );
        }
    }
    to_hlsl(module, &info, hlsl::ShaderModel::V5_1)
}

fn what_fxc_lacks_is_noticed() -> Outcome {
    let verdict = |body: &str| {
        let head = "@compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32)";
        suits_fxc(&naga::front::wgsl::parse_str(&format!(
            "{head} {{ var v = array(vec4f(), vec4f()); {body} }}"
        ))?)
    };
    verdict("v[i][2] = v[0][i];")?;
    assert!(verdict("if i > 0 { v[1][i] = 1.0; }").is_err());
    assert!(verdict("v[0] = subgroupAdd(v[1]);").is_err());
    Ok(())
}

/// naga gives every array and struct a layout, which Vulkan allows only in buffers and drivers ignore
/// elsewhere. No WGSL avoids that, and spirv-val stops at its first complaint. Delete this once
/// <https://github.com/gfx-rs/wgpu/issues/7696> is fixed.
fn without_stray_layouts(words: &[u32]) -> Vec<u32> {
    const ARRAYS: [u16; 2] = [28, 29];
    const STRUCT: u16 = 30;
    const POINTER: u16 = 32;
    const DECORATE: u16 = 71;
    const DECORATE_MEMBER: u16 = 72;
    const UNIFORM_AND_STORAGE: [u32; 2] = [2, 12];
    /// ColMajor, ArrayStride, MatrixStride and Offset.
    const LAYOUTS: [u32; 4] = [5, 6, 7, 35];

    let (header, mut rest) = words.split_at(5);
    let all: Vec<&[u32]> =
        std::iter::from_fn(|| rest.split_off(..(rest.first()? >> 16) as usize)).collect();
    let mut in_buffers = Vec::new();
    for instruction in all.iter().rev() {
        match (instruction[0] as u16, &instruction[1..]) {
            (POINTER, &[_, class, pointee]) if UNIFORM_AND_STORAGE.contains(&class) => {
                in_buffers.push(pointee)
            }
            (op, [whole, parts @ ..])
                if (op == STRUCT || ARRAYS.contains(&op)) && in_buffers.contains(whole) =>
            {
                in_buffers.extend(parts);
            }
            _ => {}
        }
    }
    let is_stray = |it: &[u32]| match (it[0] as u16, &it[1..]) {
        (DECORATE, [whole, kind, ..]) | (DECORATE_MEMBER, [whole, _, kind, ..]) => {
            LAYOUTS.contains(kind) && !in_buffers.contains(whole)
        }
        _ => false,
    };
    header.iter().chain(all.into_iter().filter(|it| !is_stray(it)).flatten()).copied().collect()
}

/// See `parts/cells_quads.wgsl`.
fn keeps_tiles_aligned(module: &Module) -> Outcome {
    let mut shared =
        module.global_variables.iter().filter(|it| it.1.space == AddressSpace::WorkGroup);
    match shared.find(|it| !module.types[it.1.ty].inner.size(module.to_ctx()).is_multiple_of(16)) {
        Some((_, it)) => Err(format!("{:?} is not a multiple of 16 bytes", it.name).into()),
        None => Ok(()),
    }
}

/// Says whether it is one that runs everywhere.
fn translate(source: &str, kernel: &str, spirv: &std::path::Path) -> Outcome<bool> {
    let module = naga::front::wgsl::parse_str(source)?;
    let info = validated(&module, Capabilities::all())?;
    let (has_matrices, has_subgroups) =
        (FOR_MATRIX_UNITS.contains(&kernel), source.contains("subgroupAdd"));
    // Only Vulkan gets kernels in f64.
    let has_f64 = source.contains("enable wgpu_f64");
    if !has_f64 {
        to_msl(&module, &info)?;
    }
    if source.contains("coop_mat") {
        keeps_tiles_aligned(&module)?;
    }
    if !has_matrices && !has_f64 {
        to_hlsl(
            &module,
            &validated(&module, hlsl::supported_capabilities())?,
            hlsl::ShaderModel::V6_4,
        )?;
    }
    let is_portable = !has_matrices && !has_subgroups && !has_f64;
    if is_portable {
        suits_fxc(&module)?;
    }
    let (lang_version, vulkan) =
        if is_portable { ((1, 0), "vulkan1.0") } else { ((1, 6), "vulkan1.3") };
    let use_storage_input_output_16 = false;
    let capabilities = is_portable.then(|| [spv::Capability::Shader].into_iter().collect());
    let options = spv::Options {
        lang_version,
        capabilities,
        use_storage_input_output_16,
        ..Default::default()
    };
    let words = without_stray_layouts(&spv::write_vec(&module, &info, &options, None)?);
    fs::write(spirv, words.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>())?;
    let output = Command::new(spirv_val()).args(["--target-env", vulkan]).arg(spirv).output()?;
    match output.status.success() {
        true => Ok(is_portable),
        false => Err(String::from_utf8_lossy(&output.stderr).into()),
    }
}

fn every_shader_translates() -> Outcome {
    let (shaders, folder) = (Vec::from_iter(recorded()?), tempfile::tempdir()?);
    let each = |half: usize| {
        let file = folder.path().join(format!("{half}.spv"));
        let outcome = |(source, kernel): &(String, String)| {
            translate(source, kernel, &file).map_err(|error| format!("{kernel}: {error}"))
        };
        shaders.iter().skip(half).step_by(2).map(outcome).collect::<Vec<_>>()
    };
    let outcomes = std::thread::scope(|scope| {
        let other = scope.spawn(|| each(1));
        [each(0), other.join().unwrap()].concat()
    });
    let errors: std::collections::BTreeSet<_> =
        outcomes.iter().filter_map(|it| it.as_ref().err()).collect();
    assert!(errors.is_empty(), "{errors:#?}");
    let portable = outcomes.iter().filter(|it| **it == Ok(true)).count();
    println!("{} shaders were translated, {portable} of them for FXC too", shaders.len());
    Ok(())
}
