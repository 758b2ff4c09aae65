//! Which weights stay in RAM, and which are read from disk.

/// How a plan's weights are divided between RAM and the disk.
#[derive(Clone, Debug, Default)]
pub struct Tiers {}
