//! The ops. Each file has the rows for one family.

mod arithmetic;
mod attention;
#[cfg(target_arch = "x86_64")]
mod byte_products;
mod call;
mod fold;
mod fused_attention;
mod grid;
mod indexing;
mod layout;
mod making;
mod norms;
mod quantised;
mod recurrent;
mod reductions;
mod resize;
mod selecting;
mod sequences;
#[cfg(feature = "fft")]
mod signals;
mod windows;

pub(super) use self::call::Call;
use super::{graph::Node, known::MAX_KNOWN, value::Value};
use crate::{Result, Tensor};

/// Takes the first input, in its lane's dtype.
type OnTensor = fn(&Call<'_>, Tensor) -> Result<Tensor>;

pub(super) enum Rule {
    /// The result has the type of the first input.
    Same(OnTensor),
    /// The result is true or false.
    Test(OnTensor),
    One(fn(&Call<'_>) -> Result<Value>),
    Several(fn(&Call<'_>) -> Result<Vec<Value>>),
    If,
    Loop,
    Scan,
    SequenceMap,
}

pub(super) struct Op {
    /// It starts with its domain, unless that is the standard one.
    pub name: &'static str,
    /// Older opsets gave it another meaning.
    pub since: i64,
    /// A letter for each: `T` is a tensor, `H` a few numbers that the host needs, `D` data that it needs,
    /// `S` a statistic, which is not trained, `m` a mask for attention, `Q` a sequence and `A` a tensor or a
    /// sequence. A small letter may be left out. `*` is any number of tensors, and `+` of tensors or sequences.
    inputs: &'static str,
    /// Like `!axis:i mode:s=a|b`, where `!` requires one. The types are `f`loat, `i`nt, `s`tring,
    /// `t`ensor, `g`raph and `e`lement type, and a capital is a list.
    attributes: &'static str,
    pub rule: Rule,
}

const fn op(
    name: &'static str,
    since: i64,
    inputs: &'static str,
    attributes: &'static str,
    rule: Rule,
) -> Op {
    Op { name, since, inputs, attributes, rule }
}

const CONTROL: &[Op] = &[
    op("If", 1, "H", "!then_branch:g !else_branch:g", Rule::If),
    op("Loop", 1, "hh+", "!body:g", Rule::Loop),
    op("SequenceMap", 17, "Q+", "!body:g", Rule::SequenceMap),
    op(
        "Scan",
        9,
        "T*",
        "!body:g !num_scan_inputs:i scan_input_axes:I scan_input_directions:I scan_output_axes:I \
         scan_output_directions:I",
        Rule::Scan,
    ),
];

const FAMILIES: &[&[Op]] = &[
    CONTROL,
    arithmetic::OPS,
    attention::OPS,
    fused_attention::OPS,
    grid::OPS,
    indexing::OPS,
    layout::OPS,
    making::OPS,
    norms::OPS,
    quantised::OPS,
    recurrent::OPS,
    reductions::OPS,
    resize::OPS,
    selecting::OPS,
    sequences::OPS,
    #[cfg(feature = "fft")]
    signals::OPS,
    #[cfg(feature = "linalg")]
    &[op("Det", 11, "T", "", Rule::Same(|_, x| crate::linalg::det(&x)))],
    windows::OPS,
];

pub(super) fn find(name: &str) -> Option<&'static Op> {
    FAMILIES.iter().copied().flatten().find(|it| it.name == name)
}

/// What an op allows of one attribute.
pub(super) struct Allowed {
    pub letter: char,
    /// Empty if any will do.
    values: &'static str,
}

impl Allowed {
    pub fn allows(&self, value: &str) -> bool {
        self.values.is_empty() || self.values.split('|').any(|it| it == value)
    }
}

impl Op {
    pub fn attribute(&self, name: &str) -> Option<Allowed> {
        let mut all = self.attributes.split(' ').map(|it| it.trim_start_matches('!'));
        let rest = all.find_map(|it| it.strip_prefix(name)?.strip_prefix(':'))?;
        Some(Allowed { letter: rest.chars().next()?, values: rest.get(2..).unwrap_or_default() })
    }

    fn input(&self, at: usize) -> Option<char> {
        self.inputs
            .chars()
            .nth(at)
            .or_else(|| self.inputs.chars().last().filter(|it| "*+".contains(*it)))
    }

    /// Refuses a sequence in place of a tensor, and the other way round.
    pub fn check_kind(&self, at: usize, value: &Value) -> Result<()> {
        let (letter, is_sequence) = (self.input(at), value.as_sequence().is_some());
        let fits = matches!(letter, Some('A' | '+')) || is_sequence == (letter == Some('Q'));
        ensure!(
            fits,
            "its input {at} must be a {}",
            if is_sequence { "tensor" } else { "sequence" }
        );
        Ok(())
    }

    /// The most elements that an input may have, if the host needs it.
    pub fn limit_on_host(&self, at: usize) -> Option<usize> {
        match self.input(at)? {
            'H' | 'h' => Some(MAX_KNOWN),
            'D' => Some(usize::MAX),
            _ => None,
        }
    }

    /// The input that is a mask for attention.
    pub fn mask(&self) -> Option<usize> {
        self.inputs.find('m')
    }

    pub fn is_setting(&self, at: usize) -> bool {
        matches!(self.input(at), Some('H' | 'h' | 'D' | 'S' | 's'))
    }

    /// Afterwards the rule can count on what is required.
    pub fn check(&self, node: &Node) -> Result<()> {
        for at in 0..node.inputs.len().max(self.inputs.trim_end_matches(['*', '+']).len()) {
            let is_given = node.inputs.get(at).is_some_and(Option::is_some);
            match self.input(at) {
                Some(letter) => ensure!(is_given || letter.is_lowercase(), "it lacks input {at}"),
                None => ensure!(!is_given, "it takes at most {} inputs", self.inputs.len()),
            }
        }
        let required =
            self.attributes.split(' ').filter_map(|it| it.strip_prefix('!')?.split(':').next());
        for name in required {
            ensure!(node.attribute(name).is_some(), "it lacks the attribute {name}");
        }
        Ok(())
    }
}
