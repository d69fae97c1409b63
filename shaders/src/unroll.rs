//! Unrolls the loops that a kernel marks.
//!
//! WGSL has no way to ask for it, and a tile that is indexed by a loop variable falls out of
//! registers on any compiler that declines. A marked loop has exactly this form, where `COUNT` is
//! a number or one of the kernel's constants, and its body has no `break` or `continue`:
//!
//! ```wgsl
//! for (var i = 0u; i < COUNT; i++) { // unrolled
//!     ...
//! }
//! ```

use std::fmt::Write;

/// Appends `text` to `out`, with its marked loops written out.
pub(crate) fn expand(text: &str, constants: &[(String, u32)], out: &mut String) {
    expand_lines(&text.lines().collect::<Vec<_>>(), constants, out);
}

fn expand_lines(mut lines: &[&str], constants: &[(String, u32)], out: &mut String) {
    while let Some((line, rest)) = lines.split_first() {
        lines = rest;
        let Some(header) = line.strip_suffix("{ // unrolled") else {
            out.push_str(line);
            out.push('\n');
            continue;
        };
        let (variable, count) = parse_header(header, constants)
            .unwrap_or_else(|| panic!("a kernel marks a loop that cannot be unrolled: {line}"));
        let indent = &header[..header.len() - header.trim_start().len()];
        let end = rest
            .iter()
            .position(|line| line.strip_prefix(indent) == Some("}"))
            .expect("a marked loop closes at its own indentation");
        for value in 0..count {
            let _ = writeln!(out, "{indent}{{ const {variable} = {value}u;");
            expand_lines(&rest[..=end], constants, out);
        }
        lines = &rest[end + 1..];
    }
}

fn parse_header<'a>(header: &'a str, constants: &[(String, u32)]) -> Option<(&'a str, u32)> {
    let (variable, rest) = header.trim().strip_prefix("for (var ")?.split_once(" = 0u;")?;
    let bound = rest.split_once(" < ")?.1.split_once(';')?.0;
    let count = match constants.iter().find(|(name, _)| name == bound) {
        Some(&(_, value)) => value,
        None => bound.strip_suffix('u')?.parse().ok()?,
    };
    Some((variable, count))
}

#[cfg(test)]
mod tests {
    #[test]
    fn nested_loops_are_written_out_and_others_are_kept() {
        let text = "for (var i = 0u; i < N; i++) { // unrolled
  for (var j = 0u; j < 1u; j++) { // unrolled
    f(i, j);
  }
}
for (var k = 0u; k < N; k++) {
}";
        let mut out = String::new();
        super::expand(text, &[("N".into(), 2)], &mut out);
        let pass = |i| format!("{{ const i = {i}u;\n  {{ const j = 0u;\n    f(i, j);\n  }}\n}}\n");
        assert_eq!(out, pass(0) + &pass(1) + "for (var k = 0u; k < N; k++) {\n}\n");
    }
}
