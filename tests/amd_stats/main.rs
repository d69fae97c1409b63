//! Compiles every hardware candidate for AMD chips that need not be there, and prints what each takes.
//! It fails if a default one spills. `cargo xtask amd-stats` runs it with Mesa's RADV as the driver.
//!
//! Cooperative matrices are left out, since that version of the driver lacks them.

mod radv;
mod work;

use std::{
    env,
    process::{Command, ExitCode},
};

use coracle::ShaderListing;
use coracle_tests::harness::Outcome;

use self::radv::{Compiled, Compiler};

/// Each with RADV's name for it.
const CHIPS: [(&str, &str); 2] = [("gfx1100", "gfx1100"), ("gfx90a", "aldebaran")];
const FAMILY: &str = "RADV_FORCE_FAMILY";

/// The share of multiply-adds among the instructions of the loop that has most of them.
fn multiply_add_share(assembly: &str) -> Option<f64> {
    let lines: Vec<_> = assembly.lines().map(str::trim).filter(|it| !it.is_empty()).collect();
    let is_multiply_add = |line: &&&str| {
        ["v_fma", "v_mac_f32", "v_mad_f32", "v_pk_fma_f32", "v_dual_fma"]
            .iter()
            .any(|it| line.starts_with(it))
    };
    // A loop runs from a label to the last branch back to it.
    let loops = lines.iter().enumerate().filter_map(|(start, line)| {
        let label = line.strip_suffix(':')?;
        let goes_back =
            |it: &&str| it.contains("branch") && it.split_whitespace().nth(1) == Some(label);
        let body = &lines[start..=start + lines[start..].iter().rposition(goes_back)?];
        Some((
            body.iter().filter(is_multiply_add).count(),
            body.iter().filter(|it| !it.ends_with(':')).count(),
        ))
    });
    loops.max().map(|(multiply_adds, all)| multiply_adds as f64 / all as f64)
}

fn report(chip: &str) -> Outcome {
    let (compiler, mut faults) = (Compiler::open()?, Vec::new());
    println!("\n{chip}; * marks a default, and waves are those that fit on one SIMD unit");
    println!("{:<28}{:<52}  VGPRs  SGPRs spilled    LDS  waves", "work", "kernel");
    for (name, tensor) in work::all()? {
        for shader in ShaderListing::behind(&tensor)? {
            let Compiled { statistics, assembly } = compiler.compile(&shader)?;
            let count =
                |key: &str| statistics.get(key).copied().ok_or(format!("RADV reports no {key}"));
            let spilled = count("Spilled VGPRs")?
                + count("Spilled SGPRs")?
                + count("Scratch size")?.div_ceil(256);
            let kernel = format!(
                "{} {}{}",
                shader.kernel,
                shader.candidate,
                if shader.is_default { " *" } else { "" }
            );
            print!("{name:<28}{kernel:<52}");
            for figure in [
                count("VGPRs")?,
                count("SGPRs")?,
                spilled,
                count("LDS size")?,
                count("Subgroups per SIMD")?,
            ] {
                print!("{figure:>7}");
            }
            if shader.is_default && name == work::LARGE_MATMUL {
                let share = multiply_add_share(&assembly).ok_or("the assembly shows no loop")?;
                print!("  main loop: {:.0}% multiply-adds", 100.0 * share);
                faults
                    .extend((share < 0.7).then(|| format!("{kernel} has under 70% multiply-adds")));
            }
            println!();
            faults.extend(
                (shader.is_default && spilled > 0).then(|| format!("{kernel} spills in {name}")),
            );
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(format!("on {chip}: {}", faults.join("; ")).into()) }
}

/// The driver reads the chip from the environment, so each gets a process.
fn run() -> Outcome<bool> {
    if let Some((chip, _)) = CHIPS.iter().find(|it| env::var(FAMILY).as_deref() == Ok(it.1)) {
        return report(chip).map(|()| true);
    }
    let mut all_pass = true;
    for (_, family) in CHIPS {
        all_pass &= Command::new(env::current_exe()?).env(FAMILY, family).status()?.success();
    }
    Ok(all_pass)
}

fn main() -> ExitCode {
    match run().inspect_err(|error| eprintln!("error: {error}")) {
        Ok(true) => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}
