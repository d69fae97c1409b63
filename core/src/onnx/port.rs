//! What a model takes and gives.

use std::fmt;

use super::{ElementType, wire::Message};

/// An input or an output, as the model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub element: ElementType,
    /// Its sizes, unless even their number is open.
    pub shape: Option<Vec<Size>>,
    /// Whether it is a list of such tensors.
    pub is_sequence: bool,
}

/// One size of a [`Port`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Size {
    /// Just this one.
    Fixed(usize),
    /// Any. The name may be empty.
    Dynamic(String),
}

impl Port {
    /// The error says what it is in place of a tensor of numbers.
    pub(super) fn read(port: &Message) -> Result<Self, String> {
        let declared = port.message(2);
        let sequence = declared.and_then(|it| it.message(4));
        let kind = sequence.map_or(declared, |it| it.message(1));
        let Some(tensor) = kind.and_then(|it| it.message(1)) else {
            let others =
                [(4, "nested sequence"), (5, "map"), (8, "sparse tensor"), (9, "optional")];
            let found = others.iter().find(|(field, _)| kind.is_some_and(|it| it.has(*field)));
            return Err(found.map_or("undefined", |(_, name)| name).into());
        };
        let size = |dim: &Message| match usize::try_from(dim.int(1)) {
            Ok(size) if dim.has(1) => Size::Fixed(size),
            _ => Size::Dynamic(dim.text(2)),
        };
        Ok(Self {
            name: port.text(1),
            element: ElementType::numbered(tensor.int(1))?,
            shape: tensor.message(2).map(|it| it.messages(1).map(size).collect()),
            is_sequence: sequence.is_some(),
        })
    }

    pub(super) fn admits(&self, shape: &[usize]) -> bool {
        let fits =
            |(size, &given): (&Size, &usize)| !matches!(size, Size::Fixed(it) if *it != given);
        self.shape
            .as_ref()
            .is_none_or(|it| it.len() == shape.len() && it.iter().zip(shape).all(fits))
    }
}

/// Like `pixels: float [batch, 3, 224, 224]`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_sequence { "sequence of " } else { "" };
        write!(f, "{}: {kind}{}", self.name, self.element)?;
        let Some(shape) = &self.shape else { return Ok(()) };
        let sizes = shape.iter().map(|size| match size {
            Size::Fixed(size) => size.to_string(),
            Size::Dynamic(name) if name.is_empty() => "?".into(),
            Size::Dynamic(name) => name.clone(),
        });
        write!(f, " [{}]", sizes.collect::<Vec<_>>().join(", "))
    }
}
