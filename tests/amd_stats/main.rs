//! Compiles the hardware candidates for AMD chips that need not be there, and prints what each takes.
//! It fails if a default one spills, has atomics or exceeds the limit for its main loop.
//! `cargo xtask amd-stats` runs it with Mesa's RADV as the driver. With `--defaults` it leaves out the other candidates.

mod assembly;
mod radv;
mod work;

use std::{
    collections::HashSet,
    env,
    process::{Command, ExitCode},
};

use coracle::{Chip, ShaderListing};
use coracle_tests::harness::Outcome;

use self::{
    assembly::{Payload, has_atomics, main_loop},
    radv::{Compiled, Compiler},
};

/// Each with RADV's name for it, and the width of its subgroups. AMD's graphics chips can run either width.
const CHIPS: [(&str, &str, usize); 5] = [
    ("gfx1100", "navi31", 32),
    ("gfx1100", "navi31", 64),
    ("gfx1201", "gfx1201", 64),
    ("gfx940", "gfx940", 64),
    ("gfx90a", "mi200", 64),
];
/// The place among those that a process is for.
const CHIP: &str = "CORACLE_AMD_CHIP";

/// The most instructions that the main loop of some work may take for each multiply-add, matrix
/// instruction or weight. They hold on gfx1100. The first holds on the others too, but for gfx940,
/// whose multiply-adds the driver's disassembler cannot read.
const LIMITS: [(&str, Payload, f64); 9] = [
    ("matmul 4096, f32", Payload::MultiplyAdds, 1.0 / 0.7),
    ("matmul 4096, f16", Payload::Matrices, 12.0),
    ("prefill, f16", Payload::Matrices, 12.0),
    ("prefill, q4_0", Payload::Matrices, 20.0),
    ("prefill, q4_k", Payload::Matrices, 20.0),
    ("decode, q4_0", Payload::PackedDots, 1.7),
    ("decode, q4_k", Payload::PackedDots, 2.2),
    ("gated decode, q4_0", Payload::PackedDots, 1.7),
    ("gated decode, q4_k", Payload::PackedDots, 2.2),
];

fn payload_of(kernel: &str) -> Option<(Payload, &'static str)> {
    match kernel {
        "matmul_cooperative" | "attention_cooperative" | "attention_backward_cooperative" => {
            Some((Payload::Matrices, "v_wmma"))
        }
        "matvec_bytes" => Some((Payload::PackedDots, "weight")),
        "matmul_workgroup" | "matvec" | "attention_tiles" | "attention_backward_tiles" => {
            Some((Payload::MultiplyAdds, "multiply-add"))
        }
        _ => None,
    }
}

struct Findings {
    faults: Vec<String>,
    /// What its main loop is for, and how many instructions that takes for each unit.
    cost: Option<(Payload, f64)>,
}

/// Prints a row.
fn report_shader(compiler: &Compiler, work: &str, shader: &ShaderListing) -> Outcome<Findings> {
    let Compiled { statistics, assembly } = compiler.compile(shader)?;
    let count = |key: &str| statistics.get(key).copied().ok_or(format!("RADV reports no {key}"));
    let spilled =
        count("Spilled VGPRs")? + count("Spilled SGPRs")? + count("Scratch size")?.div_ceil(256);
    let mark = if shader.is_default { '*' } else { ' ' };
    print!("{work:<30}{mark}{:<22}", shader.kernel);
    for figure in [count("VGPRs")?, spilled, count("LDS size")?, count("Subgroups per SIMD")?] {
        print!("{figure:>8}");
    }
    let found = payload_of(shader.kernel)
        .and_then(|(payload, unit)| Some((payload, unit, main_loop(&assembly, payload)?)));
    let cost = found.map(|(payload, unit, it)| {
        let units = it.payload * if payload == Payload::PackedDots { 4 } else { 1 };
        let each = it.instructions as f64 / units as f64;
        print!("{:>8}{:>6}  {each:.2} for each {unit}", it.instructions, it.loads);
        (payload, each)
    });
    println!("  {}", shader.candidate);
    let faults = [
        (spilled > 0, "spills"),
        (has_atomics(&assembly) && !work::may_have_atomics(work), "has atomics"),
    ];
    let faults = faults
        .into_iter()
        .filter(|it| it.0)
        .map(|it| format!("{} {} in {work}", shader.kernel, it.1));
    Ok(Findings { faults: faults.collect(), cost })
}

fn report(name: &str, lanes: usize, takes_all: bool) -> Outcome {
    let (compiler, mut faults, mut seen) = (Compiler::open(lanes)?, Vec::new(), HashSet::new());
    let chip = Chip { lanes, has_matrix_units: compiler.has_matrix_units };
    println!(
        "\n{name} with subgroups of {lanes}; * marks a default, and waves are those that fit on one SIMD unit"
    );
    println!("{:<31}{:<22}   VGPRs spilled     LDS   waves    loop loads", "work", "kernel");
    for (work, tensor) in work::all(&ShaderListing::device(chip))? {
        let limit = LIMITS.iter().find(|it| it.0 == work);
        let limit = limit
            .filter(|it| name == "gfx1100" || (it.1 == Payload::MultiplyAdds && name != "gfx940"));
        let mut costs = Vec::new();
        for shader in ShaderListing::behind(&tensor, chip)? {
            let is_new = (takes_all || shader.is_default) && seen.insert(shader.source.clone());
            if is_new || (shader.is_default && limit.is_some()) {
                let Findings { faults: own, cost } = report_shader(&compiler, &work, &shader)?;
                if shader.is_default {
                    faults.extend(own);
                    costs.extend(cost);
                }
            }
        }
        if let Some(&(_, payload, most)) = limit
            && !costs.iter().any(|it| it.0 == payload && it.1 <= most)
        {
            faults.push(format!("{work} has no main loop within {most:.2} instructions"));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(format!("on {name}: {}", faults.join("; ")).into()) }
}

/// The driver reads the chip from the environment, so each gets a process.
fn run() -> Outcome<bool> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if !arguments.is_empty() && arguments != ["--defaults"] {
        return Err("its only flag is --defaults".into());
    }
    if let Ok(place) = env::var(CHIP) {
        let (name, _, lanes) =
            *CHIPS.get(place.parse::<usize>()?).ok_or("there is no such chip")?;
        return report(name, lanes, arguments.is_empty()).map(|()| true);
    }
    let mut all_pass = true;
    for (place, (_, family, _)) in CHIPS.iter().enumerate() {
        let mut own = Command::new(env::current_exe()?);
        own.args(&arguments).env(CHIP, place.to_string()).env("RADV_FORCE_FAMILY", family);
        all_pass &= own.status()?.success();
    }
    Ok(all_pass)
}

fn main() -> ExitCode {
    match run().inspect_err(|error| eprintln!("error: {error}")) {
        Ok(true) => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}
