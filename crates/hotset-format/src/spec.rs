//! What a model computes, whatever its family.

use crate::{Result, Rope, config::Config, family::Family};

/// The shape and the maths of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    /// The `model_type` of its family.
    pub family: &'static str,
    /// Rows of the embedding and the head.
    pub vocab: usize,
    /// Elements of the residual stream.
    pub width: usize,
    /// The most positions that a sequence may have.
    pub context: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads; a divisor of `heads`.
    pub kv_heads: usize,
    /// Elements in a head.
    pub head_dim: usize,
    /// The kind of every norm.
    pub norm: NormKind,
    /// What each norm adds to the variance.
    pub norm_epsilon: f32,
    /// The feed-forward's nonlinearity.
    pub activation: Activation,
    /// Whether the feed-forward multiplies its activation by a second projection.
    pub gated: bool,
    /// Whether a learned vector for each position is added to the embedding.
    pub learned_positions: bool,
    /// Whether the mixer and the feed-forward both read the layer's input.
    pub parallel_residual: bool,
    /// Whether the mixer's and the feed-forward's outputs are normalized too.
    pub post_norms: bool,
    /// Whether each query and key head is normalized.
    pub head_norms: bool,
    /// Whether the embedding serves as the head.
    pub tied_head: bool,
    /// Multiplies the embedding.
    pub embedding_scale: f32,
    /// Multiplies what each mixer and feed-forward adds to the residual.
    pub residual_scale: f32,
    /// Multiplies attention scores.
    pub attention_scale: f32,
    /// Divides the logits.
    pub logit_divisor: f32,
    /// The rotary embeddings that layers refer to.
    pub ropes: Vec<Rope>,
    /// The layers in order.
    pub layers: Vec<Layer>,
}

/// How a vector is normalized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// By its root mean square.
    Rms,
    /// By its mean and deviation.
    Layer,
}

/// A feed-forward's nonlinearity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU through the error function.
    Gelu,
    /// GELU through its tanh approximation.
    GeluTanh,
    /// `max(x, 0)`.
    Relu,
}

/// One layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    /// What mixes positions.
    pub mixer: Mixer,
    /// What works on each position alone.
    pub feed_forward: FeedForward,
}

/// The part of a layer that mixes positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Causal attention.
    Attention {
        /// How many positions a query sees, its own included; `None` for all.
        window: Option<usize>,
        /// Index into [`ModelSpec::ropes`].
        rope: Option<usize>,
    },
    /// A gated causal convolution of each channel.
    Convolution {
        /// The length of its kernel.
        taps: usize,
    },
}

/// The part of a layer that works on each position alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeedForward {
    /// One network.
    Dense {
        /// Its inner width.
        hidden: usize,
    },
    /// A weighted sum of the few networks that a router picks.
    Experts {
        /// Each one's inner width.
        hidden: usize,
        /// How many there are.
        count: usize,
        /// How many a token uses.
        active: usize,
        /// Whether the chosen weights are scaled to sum to one.
        renormalize: bool,
    },
}

impl ModelSpec {
    /// Reads the text of a `config.json`.
    pub fn from_config(json: &str) -> Result<Self> {
        let config = Config::from_json(json)?;
        Family::of(&config)?.spec(&config)
    }

    /// Gives attention layer `index` the window that `window` returns.
    pub(crate) fn set_windows(&mut self, window: impl Fn(usize) -> Option<usize>) {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if let Mixer::Attention { window: own, .. } = &mut layer.mixer {
                *own = window(index);
            }
        }
    }
}
