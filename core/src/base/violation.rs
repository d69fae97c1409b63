//! The faults that ops find in their data while they run.

use super::ErrorKind;

/// Bad data that is found on the device. It is reported as an index that a table of one row lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    Singular,
    Indefinite,
    NotFinite,
    TooLarge,
    Batch,
    Segment,
    Edge,
    OutsideGrid,
    GridOverflow,
    MaskCount,
    Offsets,
    Lengths,
    Share,
    Window,
}

impl Violation {
    const ALL: [Self; 14] = [
        Self::Singular,
        Self::Indefinite,
        Self::NotFinite,
        Self::TooLarge,
        Self::Batch,
        Self::Segment,
        Self::Edge,
        Self::OutsideGrid,
        Self::GridOverflow,
        Self::MaskCount,
        Self::Offsets,
        Self::Lengths,
        Self::Share,
        Self::Window,
    ];

    /// The first four are faults of a matrix. So much is added to the index for the first of a batch, twice that for the next,
    /// and so on.
    pub const MATRIX_STEP: i32 = 16;

    /// Into a table of one row.
    pub fn index(self) -> i32 {
        Self::FIRST + self as i32
    }

    const FIRST: i32 = i32::MIN + 0x5ee0;

    /// What an index stands for, if it is one of these.
    pub fn behind(index: i32, size: usize) -> Option<ErrorKind> {
        let code = Some(index)
            .filter(|it| size == 1 && (Self::FIRST..i32::MIN / 2).contains(it))?
            - Self::FIRST;
        let violation = *Self::ALL.get((code % Self::MATRIX_STEP) as usize)?;
        let (problem, place) = (violation.message(), (code / Self::MATRIX_STEP) as usize);
        match (violation as u8) < Self::Batch as u8 {
            true => Some(ErrorKind::Matrix { problem, matrix: place.checked_sub(1) }),
            false => (place == 0).then_some(ErrorKind::Data(problem)),
        }
    }

    fn message(self) -> &'static str {
        match self {
            Self::Singular => "is singular",
            Self::Indefinite => "is not positive definite",
            Self::NotFinite => "holds a NaN or an infinity",
            Self::TooLarge => "has too large a norm",
            Self::Batch => "a batch vector is not sorted, or names an example that is out of range",
            Self::Segment => "a segment's index is out of range",
            Self::Edge => "an edge names a node that is missing",
            Self::OutsideGrid => "grid_cluster: a point is not finite, or lies outside the grid",
            Self::GridOverflow => {
                "grid_cluster: the grid has so many cells that their ids overflow i32; use larger cells"
            }
            Self::MaskCount => "a mask selects another number of elements than there are values",
            Self::Offsets => "offsets must start at 0, never fall, and stay within the indices",
            Self::Lengths => "a length is negative, or longer than its sequence",
            Self::Share => "a quantile must be from 0 to 1",
            Self::Window => "the windows leave a gap, so the signal cannot be rebuilt",
        }
    }
}
