//! Where the largest probabilities of a row reach a share of its sum, without sorting it.

use super::{Definition, Description, GROUP, Run};
use crate::base::Lane;

/// Sums are taken in integers of this scale, so they do not depend on the order.
const WHOLE: f32 = (1u32 << 31) as f32;

/// An item is a row of probabilities, and the share. Its results are the least probability that is needed, and how many
/// of that size are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Nucleus {
    pub len: usize,
}

impl Definition for Nucleus {
    fn describe(&self) -> Description {
        Description {
            name: "nucleus",
            operands: vec![Run::own("element", self.len), Run::own("share", 1)],
            results: (2, Lane::F32),
            threads: GROUP,
            is_by_groups: true,
            reads: 2 * self.len,
            params: vec![("length", self.len)],
            constants: vec![],
        }
    }

    /// It finds the bits of the least one a byte at a time, from the sums for each value of that byte.
    fn compute(&self, _: Lane, operands: &[&[u32]], results: &mut [u32]) {
        let mass = |bits: u32| f32::from_bits(bits).mul_add(WHOLE, 0.5) as u32;
        let (mut found, mut lacking) = (0, 0);
        for shift in [24, 16, 8, 0] {
            let mut sums = [0u32; 256];
            for &bits in operands[0].iter().filter(|&&it| (it ^ found) >> shift < 256) {
                let sum = &mut sums[(bits >> shift & 255) as usize];
                *sum = sum.wrapping_add(mass(bits));
            }
            if shift == 24 {
                let total = sums.iter().fold(0u32, |total, &it| total.wrapping_add(it));
                lacking =
                    ((total as f32 * f32::from_bits(operands[1][0])) as u32).min(total).max(1);
            }
            for (byte, &sum) in sums.iter().enumerate().rev() {
                if sum >= lacking {
                    found |= (byte as u32) << shift;
                    break;
                }
                lacking -= sum;
            }
        }
        results.copy_from_slice(&[found, (lacking.div_ceil(mass(found).max(1)) as f32).to_bits()]);
    }
}
