//! Prints a program, one dispatch a line. `b3` is a buffer, and `$0` a run-time argument.

use std::fmt::{self, Display, Formatter};

use super::{Access, Dispatch, Expr, Kernel, Program, Register, Source};
use crate::{
    ByteSize,
    ir::graph::{Routine, Word},
};

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (id, buffer) in self.buffers.iter().enumerate() {
            writeln!(f, "b{id}: {} {:?}", ByteSize(buffer.bytes), buffer.role)?;
        }
        self.dispatches.iter().try_for_each(|dispatch| writeln!(f, "{dispatch}"))
    }
}

impl Display for Dispatch {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let each: Vec<_> = match &self.kernel {
            Kernel::Joint(all) => all.iter().map(|it| Self::of_product(it).to_string()).collect(),
            Kernel::Many(all) => all.iter().map(|it| Self::of_part(it).to_string()).collect(),
            _ => Vec::new(),
        };
        if !each.is_empty() {
            return f.write_str(&each.join(" beside "));
        }
        let (prologue, accesses) = self.kernel.operands();
        let prologue = prologue.map(|expr| expr.describe(expr.last()));
        let operands: Vec<_> =
            prologue.into_iter().chain(accesses.iter().map(ToString::to_string)).collect();
        write!(f, "{}({})", self.kernel, operands.join(", "))?;
        for store in &self.epilogue.stores {
            write!(f, "; {} = {}", store.to, self.epilogue.expr.describe(store.value))?;
            if let Some(shift) = store.shift() {
                write!(f, " in row {}", self.epilogue.expr.describe(shift.rows))?;
            }
        }
        Ok(())
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Elementwise { count } => write!(f, "elementwise {count}"),
            Self::Reduce(it) => write!(f, "{:?} {}x{}x{}", it.fold, it.outer, it.len, it.inner),
            Self::Norm(it) => write!(f, "{:?} {}x{}", it.scaling, it.rows, it.len),
            Self::Narrow(it) => write!(f, "narrow {}x{}", it.lines, it.len),
            Self::Gather(it) => write!(f, "gather {} from rows {:?}", it.count, it.held_rows),
            Self::Matmul(it) => {
                let name = if it.unfolding.is_some() { "convolve" } else { "matmul" };
                write!(f, "{name} {}x{}x{}x{}", it.batches, it.lhs.lines, it.depth, it.rhs.lines)
            }
            Self::Joint(all) => write!(f, "{} matmuls of depth {}", all.len(), all[0].0.depth),
            Self::Many(all) => write!(f, "{} elementwise", all.len()),
            Self::Attention(it) => write!(f, "attention {} on {} keys", it.queries(), it.keys),
            Self::Routine { routine, count, .. } => match routine {
                Routine::Items { kernel, .. } => write!(f, "{} {count}", kernel.describe().name),
                Routine::Pool { window, .. } => write!(f, "pool {count}x{}", window.taps()),
                Routine::Unpool(window) => write!(f, "unpool {count}x{}", window.taps()),
                other => write!(f, "{other:?} {count}"),
            },
            Self::AttentionBackward(it) => {
                write!(f, "attention_backward {} of {}", it.pass.number, it.heads)
            }
            Self::Custom(it) => write!(f, "{:?} on {} items", it.call, it.items),
            Self::AttentionMerge(it) => write!(f, "attention_merge {}x{}", it.count, it.parts),
        }
    }
}

impl Display for Access {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "b{}:{}", self.buffer, self.dtype)?;
        if !self.view.is_dense() {
            write!(f, "{:?}", self.view.runs)?;
        }
        if self.view.offset != Word::from(0) {
            write!(f, "+{}", self.view.offset)?;
        }
        Ok(())
    }
}

impl Display for Word {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match (self.argument, self.fixed) {
            (Some(index), 0) => write!(f, "${index}"),
            (Some(index), fixed) => write!(f, "${index}+{fixed}"),
            (None, fixed) => write!(f, "{fixed}"),
        }
    }
}

impl Expr {
    /// Nested calls. Text that has grown long is named by its register, since a value that is used
    /// twice would double it at every step.
    fn describe(&self, value: Register) -> String {
        let mut texts: Vec<String> = Vec::new();
        let mut named = String::new();
        for (register, instruction) in self.instructions[..=value].iter().enumerate() {
            let mut text = match &instruction.source {
                Source::Result(which) => ["result", "twin"][*which].into(),
                Source::Load(access) => access.to_string(),
                Source::Address(_) => "index".into(),
                Source::Scalar(word) => word.to_string(),
                Source::Convert(from) => format!("{}({})", instruction.dtype, texts[*from]),
                Source::Apply(function, operands) => {
                    let operands: Vec<_> = operands.iter().map(|&it| texts[it].as_str()).collect();
                    format!("{}({})", function.name(), operands.join(", "))
                }
            };
            if text.len() > 120 && register != value {
                named += &format!(", where r{register} = {text}");
                text = format!("r{register}");
            }
            texts.push(text);
        }
        texts.swap_remove(value) + &named
    }
}
