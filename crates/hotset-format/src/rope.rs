//! Rotary position embeddings and their scalings.

use std::f64::consts::TAU;

use crate::{
    Result,
    config::Config,
    error::{invalid, unsupported},
    limits,
};

/// A rotary embedding. Adjacent elements of a head rotate together: a [`crate::Checkpoint`] reorders
/// the queries and keys of files that pair each element with the one `dims / 2` later.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// How many elements of a head rotate.
    pub dims: usize,
    /// The base of the frequencies.
    pub base: f32,
    /// How the frequencies are lowered for a longer context.
    pub scaling: RopeScaling,
    /// Multiplies the cosines and sines.
    pub magnitude: f32,
}

/// How rotary frequencies are lowered for a longer context.
#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    /// They are not.
    None,
    /// All are divided by one factor.
    Linear(f32),
    /// Each has a divisor of its own.
    Divisors(Vec<f32>),
    /// YaRN: slow pairs are divided by `factor`, fast ones are kept, and those between are blended.
    Yarn {
        /// The divisor of the slow pairs.
        factor: f32,
        /// The context that the model was first trained on.
        original_context: usize,
        /// The turns within that context at which blending starts and ends.
        turns: [f32; 2],
    },
}

impl Rope {
    /// Each pair's angle per position.
    pub fn frequencies(&self) -> Vec<f32> {
        let frequency = |pair: usize| {
            let plain = plain_frequency(self.base, self.dims, pair);
            match &self.scaling {
                RopeScaling::None => plain,
                RopeScaling::Linear(factor) => plain / factor,
                RopeScaling::Divisors(divisors) => plain / divisors[pair],
                RopeScaling::Yarn { factor, original_context, turns } => {
                    let pair_with = |turns: f32| {
                        let ratio = *original_context as f64 / (f64::from(turns) * TAU);
                        self.dims as f64 * ratio.ln() / (2.0 * f64::from(self.base).ln())
                    };
                    let first = pair_with(turns[0]).floor().max(0.0);
                    let last = pair_with(turns[1]).ceil().min(self.dims as f64 - 1.0);
                    let slow = ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0);
                    plain / factor * slow as f32 + plain * (1.0 - slow as f32)
                }
            }
        };
        (0..self.dims / 2).map(frequency).collect()
    }

    /// Reads a config in which the rope's own parameters have been lifted to the top.
    /// Lowers `context` where the rope is right only up to some length.
    pub(crate) fn read(config: &Config, head_dim: usize, context: &mut usize) -> Result<Self> {
        let share = config.number_or("partial_rotary_factor", 1.0)?;
        let dims = (head_dim as f64 * share) as usize;
        let dims = config.optional_count("rotary_dim", limits::HEAD)?.unwrap_or(dims);
        if dims == 0 || dims > head_dim || dims % 2 == 1 {
            return Err(invalid!("{dims} of a head's {head_dim} elements cannot rotate in pairs"));
        }
        let base = config.positive_or("rope_theta", 10_000.0)?;
        let original =
            config.optional_count("original_max_position_embeddings", limits::CONTEXT)?;
        let original_context = original.unwrap_or(*context);
        let factor = config.positive_or("factor", *context as f32 / original_context as f32)?;

        let (scaling, magnitude) = match config.text("rope_type")?.unwrap_or("default") {
            "default" | "none" => (RopeScaling::None, 1.0),
            "linear" => (RopeScaling::Linear(factor), 1.0),
            "divisors" => (divisors(config, "divisors", dims)?, 1.0),
            "llama3" => {
                let low = config.positive_or("low_freq_factor", 1.0)?;
                let high = config.positive_or("high_freq_factor", 4.0)?;
                let divisor = |pair| {
                    let turns = original_context as f32 * plain_frequency(base, dims, pair);
                    let fast = ((turns / TAU as f32 - low) / (high - low)).clamp(0.0, 1.0);
                    1.0 / ((1.0 - fast) / factor + fast)
                };
                (RopeScaling::Divisors((0..dims / 2).map(divisor).collect()), 1.0)
            }
            // Early Phi-3 configs say `yarn` for LongRoPE.
            "yarn" if config.get("short_factor").is_none() => {
                config.refuse_unless("truncate", true)?;
                let turns =
                    [config.positive_or("beta_fast", 32.0)?, config.positive_or("beta_slow", 1.0)?];
                let growth = |mscale: f64| 1.0 + 0.1 * mscale as f32 * factor.max(1.0).ln();
                let own = config.number_or("mscale", 0.0)?;
                let of_all = config.number_or("mscale_all_dim", 0.0)?;
                let has_both = own != 0.0 && of_all != 0.0;
                let magnitude = if has_both { growth(own) / growth(of_all) } else { growth(1.0) };
                (RopeScaling::Yarn { factor, original_context, turns }, magnitude)
            }
            // Past the original context every position changes, earlier ones too, so stop there.
            "longrope" | "su" | "yarn" => {
                *context = original_context.min(*context);
                let magnitude = 1.0 + factor.max(1.0).ln() / (original_context as f32).ln();
                (divisors(config, "short_factor", dims)?, magnitude.sqrt())
            }
            other => return Err(unsupported!("rope type `{other}` is not supported")),
        };
        let magnitude = config.positive_or("attention_factor", magnitude)?;
        Ok(Self { dims, base, scaling, magnitude })
    }
}

/// In f32 throughout, as `transformers` has it.
fn plain_frequency(base: f32, dims: usize, pair: usize) -> f32 {
    1.0 / base.powf((2 * pair) as f32 / dims as f32)
}

fn divisors(config: &Config, key: &str, dims: usize) -> Result<RopeScaling> {
    let divisors: Vec<f32> = config.parse(key)?.unwrap_or_default();
    if divisors.len() != dims / 2 || !divisors.iter().all(|divisor| *divisor > 0.0) {
        return Err(invalid!("the rope's `{key}` must be {} positive numbers", dims / 2));
    }
    Ok(RopeScaling::Divisors(divisors))
}
