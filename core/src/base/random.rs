//! The state of a random generator.

/// Where a random stream stands. The generator is counter-based: a random tensor follows from the
/// seed and the number of draws before it, and is the same on every device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RngState {
    /// Zero on a device that was never seeded.
    pub seed: u64,
    /// How many blocks of random bits were drawn since.
    pub draws: u64,
}

impl RngState {
    /// Draws 64 random bits on the host, with SplitMix64.
    pub fn next_u64(&mut self) -> u64 {
        self.draws = self.draws.wrapping_add(1);
        let mut bits = self.seed.wrapping_add(self.draws.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }
}
