//! Amounts of memory as people write them.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;

/// A number of bytes.
///
/// `KB`, `MB`, `GB` and `TB` are powers of 1000. `KiB` to `TiB`, and the bare letters `k` to `t`,
/// are powers of 1024. Case does not matter.
///
/// ```
/// # use coracle::ByteSize;
/// assert_eq!("1.5g".parse::<ByteSize>()?, ByteSize::mib(1536));
/// assert_eq!("4 GB".parse::<ByteSize>()?, ByteSize(4_000_000_000));
/// assert_eq!(ByteSize::mib(64).to_string(), "64MiB");
/// # Ok::<(), coracle::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

impl ByteSize {
    /// So many mebibytes.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(MIB))
    }

    /// A budget that holds this much beside the pager's staging, which grows with the budget but
    /// stays under a third of it. It is in whole mebibytes.
    pub(crate) fn with_room_to_page(self) -> Self {
        Self((self.0 + self.0 / 2).next_multiple_of(MIB))
    }
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = &lower[digits.len()..];
        let power = unit.get(..1).and_then(|prefix| "kmgt".find(prefix));
        let scale = match (power, unit.get(1..)) {
            (Some(power), Some("" | "i" | "ib")) => Some(1024f64.powi(power as i32 + 1)),
            (Some(power), Some("b")) => Some(1000f64.powi(power as i32 + 1)),
            _ => matches!(unit, "" | "b").then_some(1.0),
        };
        let number = digits.trim_end().parse::<f64>().ok();
        match number.zip(scale).map(|(number, scale)| (number * scale).round()) {
            Some(bytes) if (0.0..u64::MAX as f64).contains(&bytes) => Ok(Self(bytes as u64)),
            _ => Err(Error::invalid(
                "size",
                format!("{text:?} is not an amount of memory; write it like 512MiB, 4GB or 1.5g"),
            )),
        }
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Whole mebibytes print exactly, so that a suggested budget can be typed back in.
        let units = [("GiB", 1 << 30), ("MiB", MIB), ("KiB", KIB)];
        let fits = |&(_, scale): &(&str, u64)| {
            self.0 >= scale && (self.0.is_multiple_of(scale) || !self.0.is_multiple_of(MIB))
        };
        match units.into_iter().find(fits) {
            Some((unit, scale)) if self.0.is_multiple_of(scale) => {
                write!(f, "{}{unit}", self.0 / scale)
            }
            Some((unit, scale)) => {
                let tenths = (self.0 as f64 * 10.0 / scale as f64).round() as u64;
                write!(f, "{}.{}{unit}", tenths / 10, tenths % 10)
            }
            None => write!(f, "{}B", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ByteSize;

    #[test]
    fn sizes_parse_and_print() {
        for (text, bytes, printed) in [
            ("512MiB", 512 << 20, "512MiB"),
            (" 1.5G ", 1536 << 20, "1536MiB"),
            ("2gib", 2 << 30, "2GiB"),
            ("4GB", 4_000_000_000, "3.7GiB"),
            ("64 mb", 64_000_000, "61.0MiB"),
            ("100", 100, "100B"),
        ] {
            let size: ByteSize = text.parse().unwrap();
            assert_eq!((size.0, size.to_string().as_str()), (bytes, printed));
        }
        for text in ["", "MiB", "-1g", "1,5g", "4 gigs", "nan", "inf", "1e30", "5é", "1bb"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
    }
}
