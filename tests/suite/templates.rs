//! To be filled.

use coracle_tests::harness::Suite;

pub fn register(_: &mut Suite) {}
