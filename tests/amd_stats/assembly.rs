//! Finds the main loop in a kernel's assembly, and counts what is in it.

/// What a main loop is there for.
#[derive(Clone, Copy, PartialEq)]
pub enum Payload {
    MultiplyAdds,
    Matrices,
    PackedDots,
}

impl Payload {
    fn prefixes(self) -> &'static [&'static str] {
        match self {
            Self::MultiplyAdds => {
                &["v_fma", "v_mac_f32", "v_mad_f32", "v_pk_fma_f32", "v_dual_fma"]
            }
            Self::Matrices => &["v_wmma"],
            Self::PackedDots => &["v_dot4"],
        }
    }
}

/// Counts of instructions, with every branch taken.
pub struct MainLoop {
    pub instructions: usize,
    pub loads: usize,
    pub payload: usize,
}

fn count(lines: &[&str], prefixes: &[&str]) -> usize {
    lines.iter().filter(|line| prefixes.iter().any(|it| line.starts_with(it))).count()
}

/// Labels, each with a colon, and instructions. For a chip that its disassembler does not know, RADV prints
/// the compiler's own form, in which results come first and labels have no colon.
fn lines_of(assembly: &str) -> Vec<String> {
    let lines =
        assembly.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with("/*"));
    let plain = |line: &str| match line.split_once(" = ") {
        Some((_, instruction)) => instruction.into(),
        None if line.starts_with("BB") && !line.ends_with(':') => format!("{line}:"),
        None => line.replace("block:", ""),
    };
    lines.map(plain).collect()
}

/// The shortest among the loops that load from memory and have most of the payload.
pub fn main_loop(assembly: &str, payload: Payload) -> Option<MainLoop> {
    let lines = lines_of(assembly);
    let lines: Vec<_> = lines.iter().map(String::as_str).collect();
    // A loop runs from a label to the last branch back to it.
    let loops = lines.iter().enumerate().filter_map(|(start, line)| {
        let label = line.strip_suffix(':')?;
        let goes_back =
            |it: &&str| it.contains("branch") && it.split_whitespace().nth(1) == Some(label);
        let body = &lines[start..=start + lines[start..].iter().rposition(goes_back)?];
        // The share of multiply-adds is that of the work, so a dual instruction counts as its two halves.
        let halves: Vec<_> = body.iter().flat_map(|it| it.split(" :: ")).collect();
        let body = if payload == Payload::MultiplyAdds { &halves } else { body };
        Some(MainLoop {
            instructions: body.iter().filter(|it| !it.ends_with(':')).count(),
            loads: count(body, &["buffer_load"]),
            payload: count(body, payload.prefixes()),
        })
    });
    let loops: Vec<_> = loops.filter(|it| it.loads > 0 && it.payload > 0).collect();
    // An outer loop may have a little payload of its own.
    let most = loops.iter().map(|it| it.payload).max()?;
    loops.into_iter().filter(|it| 2 * it.payload > most).min_by_key(|it| it.instructions)
}

pub fn has_atomics(assembly: &str) -> bool {
    let on_workgroup_memory = ["ds_add", "ds_and", "ds_or", "ds_max", "ds_min", "ds_cmpst"];
    assembly.contains("_atomic_") || on_workgroup_memory.iter().any(|it| assembly.contains(it))
}
